"""An episode as a person reads it."""

import textwrap

import jax

from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.text.format import to_string
from ragen_jax.text.parse import opening_tag
from ragen_jax.text.span import take, to_list
from ragen_jax.text.tokenizer import Tokenizer


def format_episode(
    trajectories: Trajectories, index: int, tokenizer: Tokenizer, enable_think: bool
) -> str:
    episode = jax.tree.map(lambda x: x[index], trajectories)
    lines = []
    for turn in range(episode.played.sum()):
        message = to_string(take(episode.turns.messages, turn))
        reply = to_list(take(episode.dialogue.replies, turn))
        lines += [
            _speech("env", message),
            _speech("agent", opening_tag(enable_think) + tokenizer.decode(reply)),
        ]
    outcome = "success" if episode.success else "no success"
    return "\n".join([*lines, f"  {outcome}, reward {episode.returns:.2f}"])


def _speech(speaker: str, text: str) -> str:
    # A model can write terminal control codes, which must be shown and not obeyed.
    visible = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return f"  {speaker:<5} | " + textwrap.indent(visible, " " * 8 + "| ", lambda _: True)[10:]
