"""Upstream RAGEN's names, keys and files."""

import os
from pathlib import Path

import pytest

from ragen_jax.build import build_envs
from ragen_jax.cli import settings
from ragen_jax.cli.main import main, parse
from ragen_jax.config.loading import flatten
from ragen_jax.config.upstream import custom_envs, keys
from ragen_jax.config.validation import validate
from ragen_jax.envs.settings import UNSEEN_ARMS
from ragen_jax.errors import InputError
from tests.cli.small_run import ROOT, assert_refused

M, A, R = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
SOKOBAN, LAKE = "custom_envs.CoordSokoban", "custom_envs.FrozenLake.env_config"
SEARCH = "custom_envs.SearchQA.env_config"

# Overrides, and after the arrow the one setting that they change, with its value.
REACHES = f"""
model_path=a/b -> model.path 'a/b'
{M}.path=c/d -> model.path 'c/d'
seed.train=1 -> seed.train 1
+seed.val=2 -> seed.val 2
model_config.max_concurrency=3 -> api.concurrency 3
ppo_mini_batch_size=16 -> train.minibatch 16
{A}.ppo_mini_batch_size=8 -> train.minibatch 8
micro_batch_size_per_gpu=4 -> train.micro_batch 4
{A}.ppo_micro_batch_size_per_gpu=1 -> train.micro_batch 1
lora.rank=8 -> lora.rank 8
lora.alpha=16 -> lora.alpha 16.0
lora.target_modules=[q_proj,down_proj] -> lora.targets ('query', 'down')
{M}.lora_rank=4 lora.rank=8 -> lora.rank 4
{M}.lora_alpha=4 lora.target_modules=all-linear -> lora.alpha 4.0
{M}.target_modules=[o_proj] -> lora.targets ('out',)
{R}.max_model_len=999 -> rollout.max_context 999
{R}.response_length=50 -> rollout.max_reply 50
{R}.temperature=0.7 -> train.temperature 0.7
{R}.tensor_model_parallel_size=2 -> mesh.tensor 2
{R}.val_kwargs.do_sample=False -> eval.temperature 0.0
{R}.val_kwargs.temperature=1 {R}.val_kwargs.top_k=-1 -> eval.temperature 1.0
{R}.val_kwargs.top_p=0.9 -> eval.top_p 0.9
{R}.val_kwargs.top_k=5 -> eval.top_k 5
{R}.rollout_filter_strategy=min_p -> filter.strategy 'min_p'
{R}.rollout_filter_value=0.9 -> filter.value 0.9
{R}.rollout_filter_type=smallest -> filter.type 'smallest'
{R}.rollout_filter_metric=entropy_variance -> filter.score 'entropy_std'
{R}.rollout_filter_metric=reward_variance {R}.rollout_filter_include_zero=False -> filter.include_zero False
{R}.rollout_filter_top_p_prob_mode=softmax -> filter.top_p_mode 'softmax'
{R}.rollout_filter_selection_eps=0.1 -> filter.eps 0.1
{R}.rollout_filter_empty_stop_steps=-1 -> early_stop.empty_steps 0
{R}.rollout_filter_ratio=0.25 {R}.rollout_filter_type=std -> filter.strategy 'top_k'; filter.value 0.25
{R}.rollout_filter_type=std_rev -> filter.type 'smallest'
lora.enabled=true -> lora.rank 64
lora.enabled=false lora.rank=8 lora.alpha=2 -> lora.alpha 2.0
{A}.ppo_epochs=2 critic.ppo_epochs=2 -> train.epochs 2
{A}.grad_clip=2 -> optimizer.max_grad_norm 2.0
{A}.optim.weight_decay=0 -> optimizer.weight_decay 0.0
{A}.clip_ratio=0.1 {A}.clip_ratio_low=0.2 -> algorithm.clip_high 0.1
{A}.use_kl_loss=True {A}.kl_loss_type=low-var-kl -> algorithm.kl_coef 0.001; algorithm.kl_estimator 'k3'
critic.cliprange_value=0.2 -> algorithm.value_clip 0.2
collapse_detection.num_samples=all -> diagnostics.collapse_samples 1024
trainer.gradient_analysis_mode=True -> diagnostics.gradients_every 50
trainer.gradient_analysis_mode=True trainer.gradient_analysis_only=True -> diagnostics.gradients_every 50; optimizer.actor_rate 0.0; optimizer.critic_rate 0.0
trainer.gradient_analysis_mode=True trainer.exit_after_gradient_analysis=True -> diagnostics.gradients_every 50; optimizer.actor_rate 0.0; optimizer.critic_rate 0.0; train.steps 1
trainer.val_only=true use_critic=false {R}.do_sample=false -> eval.temperature 0.0; train.steps 0
trainer.resume_mode=resume_path trainer.resume_from_path=a/checkpoints/3 -> model.path 'a/checkpoints/3'
{LAKE}.is_slippery=false -> envs.FrozenLake.success_rate 1.0
custom_envs.Bandit.env_config.lo_arm_name=Ox custom_envs.Bandit.env_config.hi_arm_name=Elk -> envs.Bandit.arms 'Ox/Elk'
+{SEARCH}.retrieval_server_url=http://127.0.0.1:8001 -> envs.SearchQA.retrieval_server_url 'http://127.0.0.1:8001'
{SEARCH}.retrieval_timeout=5 {SEARCH}.train_path=a.parquet -> envs.SearchQA.data 'a.parquet'; envs.SearchQA.time_limit 5.0
{SEARCH}.max_search_results=3 {SEARCH}.max_total_chars=99 -> envs.SearchQA.max_characters 99; envs.SearchQA.passages 3
custom_envs.MetamathQA.env_config.dataset_path=a/b -> envs.MetamathQA.data 'a/b'
custom_envs.WebShop.env_config.file_path=a custom_envs.WebShop.env_config.attr_path=b -> envs.WebShop.data 'a'; envs.WebShop.instructions 'b'
custom_envs.Alfworld.env_config.score=1 -> envs.Alfworld.score 1.0
custom_envs.Alfworld.env_config.eval_dataset=eval_out_of_distribution -> envs.Alfworld.val_split 'valid_unseen'
{A}.entropy_coeff=0 -> algorithm.entropy_coef 0.0
{A}.use_kl_loss=True -> algorithm.kl_coef 0.001
{A}.use_kl_loss=True {A}.kl_loss_coef=0.1 -> algorithm.kl_coef 0.1
{A}.use_kl_loss=True {A}.kl_loss_type=low_var_kl -> algorithm.kl_coef 0.001; algorithm.kl_estimator 'k3'
{A}.use_kl_loss=False {A}.kl_loss_coef=0.1 {A}.clip_ratio_low=0.1 -> algorithm.clip_low 0.1
{A}.clip_ratio_high=0.2 -> algorithm.clip_high 0.2
{A}.loss_agg_mode=seq-mean-token-sum -> algorithm.aggregation 'seq-mean-token-sum'
{A}.filter_loss_scaling=sqrt -> filter.loss_scaling 'sqrt'
{A}.optim.lr=1e-5 -> optimizer.actor_rate 1e-05
{A}.optim.betas=[0.5,0.6] -> optimizer.beta1 0.5; optimizer.beta2 0.6
critic.optim.lr=3e-4 -> optimizer.critic_rate 0.0003
critic.optim.betas=[0.5,0.6] -> optimizer.critic_beta1 0.5; optimizer.critic_beta2 0.6
algorithm.adv_estimator=rloo -> algorithm.estimator 'rloo'
algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=False -> algorithm.estimator 'dr_grpo'
algorithm.bi_level_gae=True -> algorithm.estimator 'bi_level_gae'
algorithm.gamma=0.9 -> algorithm.gamma 0.9
algorithm.lam=0.8 -> algorithm.lam 0.8
algorithm.high_level_gamma=0.7 -> algorithm.turn_gamma 0.7
algorithm.soft_advantage_reweight=True -> filter.strategy 'soft'
algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.2 -> algorithm.kl_coef 0.2; algorithm.kl_in 'reward'
algorithm.use_kl_in_reward=True algorithm.kl_penalty=mse -> algorithm.kl_coef 0.001; algorithm.kl_estimator 'k2'; algorithm.kl_in 'reward'
agent_proxy.context_window_mode=single_turn agent_proxy.max_context_window=2 -> rollout.context_mode 'single_turn'; rollout.window 2
agent_proxy.max_turn=3 -> rollout.max_turns 3
agent_proxy.max_actions_per_turn=5 -> rollout.max_actions_per_turn 5
agent_proxy.action_sep=| -> rollout.action_separator '|'
agent_proxy.enable_think=False -> rollout.enable_think False
agent_proxy.use_turn_scores=True -> algorithm.turn_scores True
agent_proxy.reward_normalization.grouping=inductive -> algorithm.normalize_over 'tag'
agent_proxy.reward_normalization.method=mean_std -> algorithm.normalize 'mean_std'
es_manager.format_penalty=-1 -> rollout.format_penalty -1.0
es_manager.train.env_groups=4 -> train.groups 4
es_manager.train.group_size=4 -> train.group_size 4
es_manager.train.env_configs.tags=[Bandit] -> train.tags ('Bandit',)
es_manager.train.env_configs.n_groups=[4] -> train.groups 4; train.shares (4,)
es_manager.val.env_groups=64 -> eval.groups 64
es_manager.val.group_size=2 -> eval.group_size 2
es_manager.val.env_configs.tags=["Bandit"] -> eval.tags ('Bandit',)
es_manager.val.env_configs.n_groups=[4] -> eval.groups 4; eval.shares (4,)
{SOKOBAN}.max_actions_per_traj=20 -> envs.CoordSokoban.max_actions 20
{SOKOBAN}.env_instruction=Push! -> envs.CoordSokoban.custom_instruction 'Push!'
{SOKOBAN}.max_tokens=100 {SOKOBAN}.env_type=sokoban -> envs.CoordSokoban.token_hint 100
{SOKOBAN}.env_config.dim_x=7 -> envs.CoordSokoban.rows 7
{SOKOBAN}.env_config.dim_y=8 -> envs.CoordSokoban.columns 8
{SOKOBAN}.env_config.num_boxes=2 -> envs.CoordSokoban.num_boxes 2
{SOKOBAN}.env_config.search_depth=30 -> envs.CoordSokoban.search_depth 30
{SOKOBAN}.env_config.max_steps=6 -> envs.CoordSokoban.max_actions 6
{SOKOBAN}.env_config.max_steps=100 {SOKOBAN}.env_config.observation_format=coord -> envs.CoordSokoban.observation_format 'coord'
{SOKOBAN}.env_config.grid_lookup={{0:W,3:C}} -> envs.CoordSokoban.symbols 'W_OCXPS'
{LAKE}.grid_lookup={{0:A}} -> envs.FrozenLake.symbols '_OGAX√'
{LAKE}.grid_vocab={{O:pit}} -> envs.FrozenLake.meanings ('ice', 'pit', 'goal', 'player', 'player in hole', 'player on goal')
{LAKE}.size=8 -> envs.FrozenLake.size 8
{LAKE}.p=0.8 -> envs.FrozenLake.ice_probability 0.8
{LAKE}.success_rate=1 -> envs.FrozenLake.success_rate 1.0
custom_envs.Bandit.env_config.split=test -> envs.Bandit.arms {UNSEEN_ARMS!r}
custom_envs.SimpleSudoku.env_config.grid_size=4 -> envs.SimpleSudoku.size 4
custom_envs.SimpleSudoku.env_config.difficulty=hard -> envs.SimpleSudoku.difficulty 'hard'
custom_envs.game_2048.env_config.size=5 -> envs.game_2048.size 5
custom_envs.game_2048.env_config.two_prob=0.5 -> envs.game_2048.two_prob 0.5
custom_envs.game_2048.env_config.use_log_reward=false -> envs.game_2048.use_log_reward False
custom_envs.rubikscube.env_config.scramble_depth=3 -> envs.rubikscube.scramble_depth 3
custom_envs.rubikscube.env_config.max_steps=8 -> envs.rubikscube.max_actions 8
trainer.total_training_steps=50 -> train.steps 50
trainer.test_freq=-1 -> train.eval_every 0
trainer.save_freq=-1 -> train.save_every 0
trainer.val_before_train=False -> train.eval_first False
trainer.gradient_analysis_mode=True trainer.gradient_analysis_every=7 -> diagnostics.gradients_every 7
collapse_detection.compute_freq=2 -> diagnostics.collapse_every 2
collapse_detection.num_samples=8 -> diagnostics.collapse_samples 8
collapse_detection.first_turn_enabled=false -> diagnostics.collapse_first_turn False
collapse_detection.multi_turn_enabled=false -> diagnostics.collapse_trajectory False
output.dir=a/b output.keep_batch_keys=null -> output.dir 'a/b'
output.format=jsonl -> output.format 'jsonl'
""".strip().split("\n")  # noqa: E501


@pytest.fixture(autouse=True)
def _own_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def read(*arguments, command="train"):
    chosen = settings.read(parse([command, *arguments]))
    with chosen.naming_origins():
        validate(chosen.config)
    return chosen


def base(*overrides, command="train"):
    return read("--config-name", "base", *overrides, command=command)


@pytest.mark.parametrize("case", REACHES, ids=lambda case: case.partition(" ->")[0][-40:])
def test_a_key_reaches_its_setting_and_no_other(case):
    overrides, expected = case.split(" -> ")
    before, after = flatten(base().config), flatten(base(*overrides.split()).config)
    changed = [f"{name} {value!r}" for name, value in after.items() if value != before[name]]
    assert sorted(changed) == expected.split("; ")


def test_every_key_has_a_case_and_is_in_the_manual():
    cases, manual = Path(__file__).read_text(), (ROOT / "docs/migrating.md").read_text()
    for key in (*keys.DIRECT, *keys.JOINT, *custom_envs.DIRECT, *custom_envs.DERIVED):
        if not key.startswith("output."):
            assert f"{key}=" in "".join(REACHES) or f"{key.rpartition('.')[2]}=" in cases, key
            assert f"{key.rpartition('.')[2]}`" in manual, key


@pytest.mark.parametrize(
    ("name", "tag", "turns", "validation", "reply"),
    [
        ("base", "CoordSokoban", (5, 2, 10), ([512], 1), 400),
        ("_2_sokoban", "CoordSokoban", (5, 2, 10), ([512], 1), 400),
        ("eval", "CoordSokoban", (5, 2, 10), ([32], 16), 400),
        ("_1_bandit", "Bandit", (1, 1, 1), ([256, 256], 1), 500),
        ("_3_frozen_lake.yaml", "CoordFrozenLake", (5, 2, 10), ([512], 1), 400),
    ],
)
def test_what_a_name_means(name, tag, turns, validation, reply):
    config = read("--config-name", name).config
    training, validating = (build_envs(config, section) for section in ("train", "eval"))
    (spec,), rules, algorithm = training.specs, training.config, config.algorithm
    assert (spec.tag, spec.groups, training.group_size) == (tag, 8, 16)
    assert (rules.max_turns, rules.max_actions_per_turn, spec.env.max_actions) == turns
    assert ([x.groups for x in validating.specs], validating.group_size) == validation
    assert (config.model.path, config.rollout.max_reply) == ("Qwen/Qwen2.5-3B-Instruct", reply)
    assert (algorithm.estimator, algorithm.clip_high, algorithm.kl_coef) == ("gae", 0.28, 0)
    assert (config.filter.value, config.output.format) == (1, "pkl")
    assert getattr(spec.env, "success_rate", 1) == 1


@pytest.mark.parametrize(
    ("name", "tag", "budget", "context", "batches"),
    [
        ("_4_countdown", "Countdown", (1, 1, 1), 3600, (8, 16, 512, 1)),
        ("_5_metamathqa", "MetamathQA", (5, 2, 1), 3600, (8, 16, 512, 1)),
        ("_6_webshop", "WebShop", (9, 1, 9), 15_000, (8, 16, 512, 1)),
        ("_7_lean", "Lean", (15, 4, 30), 8096, (8, 16, 512, 1)),
        ("_8_sudoku", "SimpleSudoku", (5, 2, 20), 3600, (8, 16, 32, 16)),
        ("_9_2048", "game_2048", (800, 1, 700), 8192, (8, 16, 512, 1)),
        ("_10_rubikscube", "rubikscube", (25, 4, 20), 3600, (8, 16, 512, 1)),
        ("_9_search", "SearchQA", (5, 1, 10), 5000, (16, 8, 256, 1)),
        ("_10_deepcoder", "DeepCoder", (1, 1, 1), 3600, (8, 16, 512, 1)),
    ],
)
def test_the_names_of_the_other_environments(name, tag, budget, context, batches):
    config = read("--config-name", name).config
    rollout, sections = config.rollout, (config.train, config.eval)
    assert config.train.tags == config.eval.tags == (tag,) and rollout.max_context == context
    assert (rollout.max_turns, rollout.max_actions_per_turn, config.envs[tag].max_actions) == budget
    assert tuple(x[key] for x in sections for key in ("groups", "group_size")) == batches
    assert read("--config-name", name, "model_path=builtin").config.model.path == "builtin"


def test_upstreams_sudoku_cannot_be_filled():
    with pytest.warns(UserWarning, match="SimpleSudoku needs 32 actions and gets 10"):
        build_envs(read("--config-name", "_8_sudoku").config, "train")


def test_temperature_and_memory_share_mean_more_in_eval():
    overrides = f"{R}.temperature=0", f"{R}.gpu_memory_utilization=0.6"
    chosen = base(*overrides, "system.CUDA_VISIBLE_DEVICES=0,1", command="eval")
    assert chosen.config.eval.temperature == 0
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.6"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
    both = base(f"{R}.val_kwargs.temperature=0.2", overrides[0], command="eval")
    assert both.config.eval.temperature == 0.2


def test_our_own_settings_combine_with_upstreams():
    config = base("--config.recipe=starpo", f"{A}.clip_ratio_high=0.5").config
    assert (config.algorithm.clip_high, config.algorithm.kl_coef) == (0.5, 0.001)
    assert base("--config.model.path=builtin").config == base("model_path=builtin").config


def test_an_override_that_has_no_effect_is_named():
    Path("a.yaml").write_text("trainer:\nactor_rollout_ref: {model: {lora_rank: 8}}\ncustom_envs:")
    with pytest.warns(UserWarning, match=r"lora\.rank \(the command line\) gives way to .*line 2"):
        assert read("--config=a.yaml", "lora.rank=0", "trainer.test_freq=1").config.lora.rank == 8


def test_the_run_folder():
    assert base().workdir == Path("runs/base")
    parts = "trainer.local_log_dir=logs/", "trainer.project_name=p", "trainer.experiment_name=007"
    assert base(*parts).workdir == Path("logs/p/007")
    assert base(*parts, "trainer.default_local_dir=here").workdir == Path("here")


def test_meaningless_keys_are_named_in_one_notice():
    names = ["enable_response_mask", "ctx_manager.generation.x", "trainer.n_gpus_per_node"]
    names += [f"{SOKOBAN}.parallel_friendly", f"{SOKOBAN}.max_workers", f"{R}.enforce_eager"]
    names += ["agent_proxy.batch_adjust_mode", "collapse_detection.micro_batch_size", f"{R}.name"]
    names += [f"{R}.val_kwargs.logprobs", f"{A}.fsdp_config.param_offload", f"{R}.dtype"]
    names += [f"{R}.gpu_memory_utilization", f"{R}.max_num_batched_tokens"]
    with pytest.warns(UserWarning) as notices:
        chosen = base(*(f"{name}=1" for name in names), "trainer.logger=[console,mlflow]")
    (notice,) = notices
    assert all(name in str(notice.message) for name in [*names, "trainer.logger"])
    assert chosen.config == base().config and not chosen.environment


YAML = """\
defaults:
  - envs
  - _3_frozen_lake
  - shared
  - _self_
  - override hydra/job_logging: disabled
hydra:
  run:
    dir: ${hydra:runtime.cwd}
actor_rollout_ref:
  model:
    path: ${model_path}
    lora_rank: ${lora.rank}
ppo_mini_batch_size: ${mul:${es_manager.train.group_size},4}  # √
es_manager:
  train:
    env_groups: 8
    env_configs: {tags: [Big, Bandit], n_groups: [6, 2]}
custom_envs:
  Big:
    env_type: sokoban
    env_instruction: "Push it.\\n"
    max_tokens: 50
    env_config:
      dim_x: 7
      grid_lookup: {0: W, 1: ".", 2: G, 3: C, 4: B, 5: A, 6: "@"}
      grid_vocab: {W: rock, ".": empty}
  Unplayed: {env_type: webshop, env_config: {dataset: small}}
"""


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_yaml_file_with_defaults_references_and_a_new_tag(saving):
    Path("mine").mkdir()
    Path("mine/run.yaml").write_text(YAML, **saving)
    Path("mine/shared.yaml").write_text("lora: {rank: 8}\nppo_mini_batch_size: 2\n")
    config = read(
        "--config=mine/run.yaml", "model_path=a/b", "es_manager.train.env_groups=4"
    ).config
    assert (config.model.path, config.lora.rank, config.train.minibatch) == ("a/b", 8, 64)
    assert config.eval.tags == ("CoordFrozenLake",)
    envs = build_envs(config, "train")
    assert [(spec.tag, spec.groups) for spec in envs.specs] == [("Big", 3), ("Bandit", 1)]
    assert envs.instructions[0].startswith("Push it.\nSymbols: W rock, . empty, G target,")
    assert "within 50 tokens" in envs.instructions[0] and envs.specs[0].env.rows == 7
    assert read("--config-dir=mine", "--config-name=run").config.train.groups == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed:\n  train: [1\nlora: 2\n", r"a\.yaml, line 3: not valid YAML"),
        ("seed:\n\ttrain: 1\n", r"a\.yaml, line 2: not valid YAML"),
        ("seed: {val: 1}\nseed: {val: 2}\n", r"a\.yaml, line 2: .*duplicate key seed"),
        ("# nothing\n", r"a\.yaml is empty"),
        ("- 1\n", r"a\.yaml, line 1"),
        ("\ntrainer:\n  test_frequency: 1\n", r"a\.yaml, line 3: .*mean 'trainer\.test_freq'"),
        ("seed:\n  val: ${nothing}\n", r"seed\.val \(a\.yaml, line 2\) cannot be resolved"),
        ("seed:\n  val: many\n", r"whole number.*seed\.val \(a\.yaml, line 2\)"),
        ("algorithm: {gamma: 2}", r"at most 1.*algorithm\.gamma \(a\.yaml, line 1\)"),
        ("defaults: [bass]", r"a\.yaml, line 1: .*mean 'base'"),
        ("defaults: 3", r"a\.yaml, line 1: Unknown config name"),
        ("defaults: ['${x}']", r"a\.yaml, line 1: Unknown config name"),
        ("defaults: [a]", "among its own defaults"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read("--config=a.yaml")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["agent_proxy.max_turns=3"], ["'agent_proxy.max_turn'"]),
        (
            ["agent_proxy.max_turn=0"],
            ["from 1 to 1,024", "agent_proxy.max_turn (the command line)"],
        ),
        (["micro_batch_size_per_gpus=8"], ["mean 'micro_batch_size_per_gpu'"]),
        (["trainer.logger=[console]", "trainer.logger.x=1"], ["cannot be read"]),
        (["critic.model.lora_rank=4", f"{M}.lora_rank=8"], ["only 8"]),
        (["steps"], ["KEY=VALUE"]),
        (["enable_response_mask=False"], ["only True"]),
        (["algorithm.zero_task_advantage=True"], ["cannot be switched off"]),
        ([f"{A}.optim.lr_warmup_steps=5"], ["optimizer.schedule"]),
        ([f"{A}.ppo_epoch=2"], [f"mean '{A}.ppo_epochs'"]),
        ([f"{R}.do_sample=false"], ["greedy"]),
        (["use_critic=false"], ["gae needs a critic"]),
        ([f"{SOKOBAN}.env_config.render_mode=rgb_array"], ["text only"]),
        (["es_manager.train.env_configs.tags=[Alfword]"], ["Alfworld"]),
        (["model_config.model_name=x"], ["model_info", "gpt-4o"]),
        (["seed.val=${seed.val}"], ["draws on itself"]),
        (["algorithm.adv_estimator=remax"], ["remax", "gae, grpo, rloo"]),
        ([f"{A}.use_kl_loss=True", "algorithm.use_kl_in_reward=True"], ["both on"]),
        (["es_manager.val.env_groups=3", "es_manager.val.env_configs.n_groups=[2]"], ["sums to 2"]),
        ([f"{SOKOBAN}.env_config.dimx=7"], ["'env_config.dim_x'"]),
        (["custom_envs.Sokoban.max_tokens=7"], ["env_type"]),
    ],
)
def test_a_bad_override_is_refused(capsys, overrides, words):
    status = main(["train", "--config-name=base", "model_path=builtin", *overrides])
    assert_refused(status, capsys, *words)
    assert not any(Path().iterdir())
