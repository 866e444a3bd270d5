"""An episode as a person reads it."""

import textwrap

import jax

from ragen_jax.rollout.trajectories import Dialogue, Trajectories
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


def format_tokens(dialogue: Dialogue, index: int, tokenizer: Tokenizer) -> str:
    """One row decoded whole, with its trainable tokens in [[ ]]."""
    opening, prompts, replies = (take(part, index) for part in dialogue)
    text = tokenizer.decode(to_list(opening))
    for turn in range(int((replies.length > 0).sum())):
        prompt, reply = (tokenizer.decode(to_list(take(x, turn))) for x in (prompts, replies))
        text += f"{prompt}[[{reply}]]"
    return textwrap.indent(_visible(text), "  | ", lambda _: True)


def _speech(speaker: str, text: str) -> str:
    indented = textwrap.indent(_visible(text), " " * 8 + "| ", lambda _: True)
    return f"  {speaker:<5} | " + indented[10:]


def _visible(text: str) -> str:
    # A model can write terminal control codes, which must be shown and not obeyed.
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
