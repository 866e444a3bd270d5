# The papers' findings with the built-in model. Cases with equal settings share their runs.
seeds: [21, 22, 23]
config: sokoban
settings:
  train.groups: 16
  train.group_size: 8
  train.steps: 200
  train.eval_every: 25
  optimizer.decay_steps: 250
  algorithm.entropy_coef: 0

studies:
  stability:
    cases:
      ppo-starpo: {recipe: starpo}
      ppo-starpo_s: {recipe: starpo_s}
      ppo-snr: {recipe: snr}
      grpo-starpo: {recipe: starpo, algorithm.estimator: grpo}
      grpo-starpo_s: {recipe: starpo_s, algorithm.estimator: grpo}
      grpo-snr: {recipe: snr, algorithm.estimator: grpo}

  # Four updates a step in every case: a quarter of the episodes makes minibatches of 8.
  equal_updates:
    settings: {train.eval_every: 0, diagnostics.collapse_every: 0}
    cases:
      all: {recipe: dapo}
      filtered: {recipe: starpo_s, train.minibatch: 8}
      random: {recipe: starpo_s, train.minibatch: 8, filter.at_random: true}

  gradient_shaping:
    settings: {recipe: starpo}
    cases:
      starpo: {}
      no_kl: {algorithm.kl_coef: 0}
      clip_higher: {algorithm.clip_high: 0.28}

  # As upstream, an episode has five turns' worth of actions.
  actions_a_turn:
    settings: {recipe: starpo_s}
    cases:
      one: {rollout.max_actions_per_turn: 1, envs.CoordSokoban.max_actions: 5}
      two: {}
      five:
        rollout.max_actions_per_turn: 5
        envs.CoordSokoban.max_actions: 25
        rollout.max_reply: 12
        rollout.max_context: 160
      seven:
        rollout.max_actions_per_turn: 7
        envs.CoordSokoban.max_actions: 35
        rollout.max_reply: 14
        rollout.max_context: 170

  # Unfiltered, since a group of one has no spread.
  group_size:
    settings: {recipe: dapo, train.eval_every: 0, diagnostics.collapse_every: 0}
    cases:
      size1: {train.groups: 128, train.group_size: 1}
      size8: {}
      size32: {train.groups: 4, train.group_size: 32}

  # As upstream: five times the groups for a fifth of the steps, so equal episodes and updates.
  freshness:
    settings: {recipe: starpo_s}
    cases:
      online1: {}
      online5: {train.groups: 80, train.steps: 40, optimizer.decay_steps: 50, train.eval_every: 5}

  reasoning:
    settings: {recipe: starpo_s}
    cases:
      think: {}
      no_think: {rollout.enable_think: false}

  # The solver shows as many episodes as RL plays.
  supervised:
    settings: {recipe: starpo_s}
    cases:
      rl: {}
      supervised: {warm_start.actions: solver, warm_start.steps: 800, train.steps: 0}

  transfer:
    settings: {recipe: starpo_s}
    evaluations:
      LargerSokoban:
        eval.tags: LargerSokoban
        envs.LargerSokoban.observation_format: grid_coord # as in training
        rollout.max_context: 800
      SokobanDifferentGridVocab:
        eval.tags: SokobanDifferentGridVocab
        envs.SokobanDifferentGridVocab.observation_format: grid_coord
        rollout.max_context: 800
    cases:
      starpo_s: {}

  bandit:
    config: bandit
    settings: {train.steps: 100, optimizer.decay_steps: 100}
    cases:
      think: {}
      no_think: {rollout.enable_think: false}
      reversed-think: {train.tags: BanditRev, eval.tags: BanditRev}
      reversed-no_think: {train.tags: BanditRev, eval.tags: BanditRev, rollout.enable_think: false}
