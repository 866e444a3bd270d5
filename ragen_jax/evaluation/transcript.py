"""An episode as a person reads it."""

import textwrap

import jax

from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.text.codec import Codec
from ragen_jax.text.parse import opening_tag
from ragen_jax.text.span import Tokens, to_list
from ragen_jax.text.tokenizer import Tokenizer


def format_episode(
    trajectories: Trajectories, index: int, tokenizer: Tokenizer, codec: Codec, enable_think: bool
) -> str:
    episode = jax.tree.map(lambda x: x[index], trajectories)
    closing, before_reply = to_list(codec.after_reply), to_list(codec.before_reply)
    lines = []
    for turn in range(episode.played.sum()):
        prompt, reply = (
            to_list(Tokens(part.data[turn], part.length[turn])) for part in episode.dialogue[1:]
        )
        # After the first turn a prompt opens with the closing markers, or with all but the first.
        start = 0 if turn == 0 else len(closing) - (prompt[0] != closing[0])
        message = tokenizer.decode(prompt[start : len(prompt) - len(before_reply)])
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
