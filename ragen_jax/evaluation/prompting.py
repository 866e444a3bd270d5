"""What ReAct (arXiv 2210.03629) and Reflexion (arXiv 2303.11366) say to a model."""

import dataclasses
from collections.abc import Sequence

from ragen_jax.envs.vector import VectorEnv
from ragen_jax.evaluation.episodes import Episode
from ragen_jax.names import END_THINK, THINK
from ragen_jax.text.messages import Message

REACT = (
    "Work in a loop of thought, action and observation. In each reply, first think between "
    f"{THINK} and {END_THINK}: say what you have just learnt, what is left to do, and which step "
    "does it. Then take one action, and wait for its result."
)
REVIEWER = "You review your own failed attempt at a task, so that your next attempt goes better."
REQUEST = (
    "That attempt failed, and you will try the same task again from its start. In a few "
    "sentences, say what went wrong and what you will do differently. Name the actions. Write "
    "only that note, and do not act now."
)
NOTES = "You have failed at this task before. These are the notes that you wrote afterwards."
REMEMBERED = 3  # reflections, as in Reflexion's runs on ALFWorld


def as_react(envs: VectorEnv) -> VectorEnv:
    """Each action gets a turn of its own, so an episode has as many actions as before."""
    rules, each = envs.config, max(envs.config.actions_per_turn(x.env) for x in envs.specs)
    rules = dataclasses.replace(
        rules, guidance=REACT, max_actions_per_turn=1, max_turns=rules.max_turns * each
    )
    return dataclasses.replace(envs, config=rules)


def as_notes(reflections: Sequence[str]) -> str:
    """The latest ones, as they follow the system prompt."""
    lines = [f"After attempt {number}: {x}" for number, x in enumerate(reflections, 1) if x]
    return "\n".join([NOTES, *lines[-REMEMBERED:]]) if lines else ""


def asking_to_reflect(episode: Episode, turns: int) -> list[Message]:
    """A chat with the rules and any notes, the task, and the episode's last `turns`."""
    history = episode.history
    first, skipped = history[0], len(episode.turns) - turns
    system = [x["content"] for x in first.get("messages", ()) if x["role"] == "system"]
    parts = [f"Your instructions:\n{x}" for x in system or [first["system"]] if x]
    parts.append(f"Task:\n{first['state']}")
    parts += [f"({skipped} turns are left out here.)"] * (skipped > 0)
    for turn, after in zip(history[skipped:], history[skipped + 1 :], strict=False):
        parts.append(f"You:\n{turn['llm_raw_response']}")
        parts += [f"Result:\n{after['state']}"] * bool(after["state"])
    record = "\n\n".join([*parts, REQUEST])
    return [{"role": "system", "content": REVIEWER}, {"role": "user", "content": record}]
