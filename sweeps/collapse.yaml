# RAGEN-2's mechanism. Every case plays the same levels, and makes one update a step.
seeds: [21, 22, 23]
config: collapse

studies:
  filtering:
    cases:
      none: {}
      snr: {recipe: snr}
      random: {recipe: snr, filter.at_random: true}
