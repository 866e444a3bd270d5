# NOT RUN at this size. StraTA (arXiv 2605.06642) beside its baselines on WebShop, for 8 H100s.
# Add WebShop's files to `settings`, as envs.WebShop.data and envs.WebShop.instructions.
seeds: [21, 22, 23]
config: strata_webshop:qwen2.5-7b
settings: {strata.enabled: false}

studies:
  webshop:
    cases:
      # These two train nothing. LoRA only keeps the checkpoint of their one step small.
      react: {eval.method: react, train.steps: 0, lora.rank: 1}
      reflexion: {eval.method: reflexion, train.steps: 0, lora.rank: 1}
      grpo: {train.groups: 8, train.group_size: 16, algorithm.aggregation: auto}
      strata: {strata.enabled: true}
