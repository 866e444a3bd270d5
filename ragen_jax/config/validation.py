"""Checks on a config that need no model and no compilation."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from ragen_jax.config.combinations import CONFLICTS_IN_PLAY, check_combinations
from ragen_jax.config.defaults import MOST_EPISODES, MOST_EVALUATED, SETTINGS
from ragen_jax.config.formats import check_format
from ragen_jax.config.loading import flatten
from ragen_jax.envs.host.secrets import HIDDEN, is_secret
from ragen_jax.envs.registry import TYPES, all_settings
from ragen_jax.errors import InputError, unknown
from ragen_jax.extensions import REGISTRIES, names_in
from ragen_jax.names import has_window

_OF_EVALUATION = (
    "eval.",
    "api.",
    "envs.",
    "rollout.",
    "strata.",
    "mesh.",
    "output.",
    "seed.val",
    "model.dtype",
    "model.attention",
    "model.tuning",
    "diagnostics.collapse_samples",
)
_MAY_HOLD_A_KEY = (
    "api.url",
    "api.key_variable",
    "api.options",
)  # by mistake, which is then not repeated


def require(config: ConfigDict, name: str, condition: bool, expected: str) -> None:
    """Unless `condition` holds, raises an error with the setting's value and what is `expected`."""
    if not condition:
        value = HIDDEN if name in _MAY_HOLD_A_KEY else repr(flatten(config)[name])
        raise InputError(f"Setting {name} is {value}, but must be {expected}.")


def validate_each(config: ConfigDict) -> None:
    """All that a command which does not train needs."""
    for name, value in flatten(config).items():
        # Environments check their own. Only training needs the algorithm's functions.
        if (setting := SETTINGS.get(name)) and name not in REGISTRIES:
            require(config, name, bool(setting.limit.holds(value)), setting.limit.words)
    for section in ("train", "eval"):
        tags = config[section].tags
        for tag in tags:
            if tag not in config.envs:
                raise unknown(f"tag in {section}.tags:", tag, config.envs)
        check_format(config, section)
        one_each = len(config[section].shares) in (0, len(tags))
        require(config, f"{section}.shares", one_each, f"empty, or one for each of {section}.tags")
        enough = config[section].groups >= len(tags)
        require(config, f"{section}.groups", enough, f"at least the {len(tags)} {section}.tags")
    most = MOST_EVALUATED // config.eval.group_size
    within = f"at most {most:,}, for {MOST_EVALUATED:,} episodes an evaluation"
    require(config, "eval.groups", config.eval.groups <= most, within)
    is_plain = not is_secret("options", config.api.options)
    require(config, "api.options", is_plain, "without a credential, since it is written down")
    if bool(config.api.url) != bool(config.api.model):
        raise InputError("api.url (--api) and api.model (--api_model) must be given together.")
    check_combinations(config, CONFLICTS_IN_PLAY)


def validate_evaluation(config: ConfigDict, collapse: bool) -> None:
    """All that evaluation needs, with or without the collapse measures."""
    validate_each(config)
    reasons = config.rollout.enable_think or not collapse
    require(config, "rollout.enable_think", reasons, "on for the collapse measures")
    has_ids = config.eval.method != "reflexion" or not collapse
    require(config, "eval.method", has_ids, "plain or react for the collapse measures")


def validate_outside_agent(config: ConfigDict, collapse: bool) -> None:
    """All that the evaluation of an agent needs which is no local model."""
    validate_each(config)
    if collapse:
        raise InputError("The collapse measures need a local model's log-probabilities.")
    require(config, "strata.enabled", not config.strata.enabled, "false without a local model")


def validate(config: ConfigDict) -> None:
    """All that training needs. It runs the files of a user's own functions."""
    validate_each(config)
    settings = flatten(config)
    for name, registry in REGISTRIES.items():
        value, limit = settings[name], SETTINGS[name].limit
        require(config, name, bool(limit.holds(value)), limit.words)
        for function in names_in(value):
            registry.traits(function)
    train, model = config.train, config.builtin
    episodes = train.groups * train.group_size
    most = f"at most {MOST_EPISODES // train.group_size}, for {MOST_EPISODES:,} episodes a step"
    require(config, "train.groups", episodes <= MOST_EPISODES, most)
    strategy, value = config.filter.strategy, config.filter.value
    if strategy == "top_k_abs":
        require(config, "filter.value", value % 1 == 0, "a whole number of groups for top_k_abs")
    else:
        require(config, "filter.value", value <= 1, f"at most 1 for {strategy}")
    even_heads = model.width % (2 * model.heads) == 0
    require(config, "builtin.width", even_heads, f"a multiple of 2 x {model.heads} builtin.heads")
    grouped = model.heads % model.kv_heads == 0
    require(config, "builtin.kv_heads", grouped, f"a divisor of the {model.heads} builtin.heads")
    if config.strata.enabled:
        each, left = divmod(train.group_size, config.strata.strategies)
        dealt = f"a multiple of the {config.strata.strategies} strata.strategies, twice or more"
        require(config, "train.group_size", each >= 2 and not left, dealt)
        whole = f"a multiple of the {each} episodes of a strategy"
        require(config, "train.minibatch", train.minibatch % each == 0, whole)
    check_combinations(config)


def validate_environments(config: ConfigDict) -> None:
    """A user's host environment checks its own only once it is made, which may load data."""
    for tag in dict.fromkeys([*config.train.tags, *config.eval.tags]):
        settings = all_settings(**config.envs[tag].to_dict())
        if check := getattr(TYPES.get(settings["type"]), "check_settings", None):
            check(**settings)


def refuse_idle_settings(names: Iterable[str]) -> None:
    """Raises for a setting that cannot change how a finished run is evaluated."""
    for name in names:
        if not name.startswith(_OF_EVALUATION):
            choices = ", ".join(key + "*" * key.endswith(".") for key in _OF_EVALUATION)
            raise InputError(f"Setting {name} has no effect on a run's evaluation: only {choices}.")


def validate_batch(config: ConfigDict, shards: int) -> None:
    """`shards` devices split the episodes of a batch."""
    devices = f"the {shards} devices of mesh.data x mesh.fsdp"
    minibatch = config.train.minibatch
    require(config, "train.minibatch", minibatch % shards == 0, f"a multiple of {devices}")
    sequences, rollout = config.train.groups * config.train.group_size, config.rollout
    if has_window(rollout.context_mode, rollout.window, rollout.max_turns):
        sequences *= rollout.max_turns
    even = f"such that a step's sequences, now {sequences}, are a multiple of {devices}"
    require(config, "train.groups", sequences % shards == 0, even)
