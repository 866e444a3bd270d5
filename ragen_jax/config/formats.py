"""Which format a section's episodes are played in."""

from ml_collections import ConfigDict

from ragen_jax.config.questions import TYPE
from ragen_jax.errors import InputError


def format_of(config: ConfigDict, section: str) -> str:
    """`rollout.format` for the "train" or "eval" tags, with `auto` decided."""
    if config.rollout.format != "auto":
        return config.rollout.format
    return "chat" if _questions(config, section) else "ragen"


def check_format(config: ConfigDict, section: str) -> None:
    """Raises for what the format cannot play."""
    questions, is_chat = _questions(config, section), format_of(config, section) == "chat"
    if questions and not is_chat:
        raise InputError(
            f"Setting rollout.format is 'ragen', but must be auto or chat: {questions[0]} has the "
            f"type {TYPE}."
        )


def _questions(config: ConfigDict, section: str) -> list[str]:
    return [tag for tag in config[section].tags if config.envs.get(tag, {}).get("type") == TYPE]
