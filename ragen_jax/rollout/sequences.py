"""From dialogues to the sequences that the decoder trains on, and from its output back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ragen_jax.models import heads
from ragen_jax.models.cache import Cache, KeysAndValues
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.rollout.context import Layout
from ragen_jax.rollout.trajectories import Dialogue
from ragen_jax.sharding import row_shards
from ragen_jax.text.span import Span, Tokens, concatenate, cut, flatten, resize

LOGITS_PER_CHUNK = 2**26  # 256 MB of float32 a device
_WIDTH_SHARES, _WIDTH_STEP, _NARROWEST = (1 / 4, 3 / 8, 1 / 2, 3 / 4, 1), 8, 64
_WORTH_COMPILING = 2**16  # activations a row; each further width is compiled on its own

Result = TypeVar("Result")


class Sequences(NamedTuple):
    """One row an episode or, under a window, a turn. Each prefix serves a run of adjacent rows."""

    prefixes: Tokens
    tokens: Tokens
    replies: Tokens  # [row, turn]: what is predicted
    positions: Int[Array, "row turn token"]  # the index in `tokens` that predicts each reply token


@dataclass(frozen=True)
class Scorer:
    """The policy as the sampler saw it."""

    decoder: Decoder
    vocab_size: int
    temperature: float

    def __call__(
        self, params: Params, sequences: Sequences, prefix: KeysAndValues | None = None
    ) -> tuple[Array, Array]:
        """Log-prob and entropy at each reply token, `[row, turn, token]`."""
        hidden = hidden_states(self.decoder, params, sequences, prefix)
        return self.from_hidden(params, hidden, sequences)

    def from_hidden(
        self, params: Params, hidden: Array, sequences: Sequences
    ) -> tuple[Array, Array]:
        return _reply_log_probs(params, hidden, sequences, self.vocab_size, self.temperature)


def gather_sequences(dialogue: Dialogue, layout: Layout, rows_per_prefix: int) -> Sequences:
    """Each run of `rows_per_prefix` rows must belong to one group.

    Under a window, `dialogue` holds a single turn.
    """
    openings, prompts, replies = dialogue
    capacity = layout.prefix + layout.own
    turns = concatenate([prompts, replies])
    whole = concatenate([openings, flatten(turns, capacity)], capacity)
    shared = openings.length
    if not layout.window:
        shared = layout.shared_length(openings.length, prompts.length[:, 0])
    prefixes = jax.tree.map(
        lambda x: x.reshape(-1, rows_per_prefix, *x.shape[1:])[:, 0],
        cut(whole, 0, shared, layout.prefix),
    )
    starts = (openings.length - shared)[:, None] + jnp.cumsum(turns.length, -1) - replies.length
    positions = jnp.where(replies.mask, starts[..., None] - 1 + jnp.arange(replies.capacity), 0)
    return Sequences(prefixes, cut(whole, shared, whole.length, layout.own), replies, positions)


def at_fitting_width(
    decoder: Decoder, usual: int, function: Callable[[Sequences], Result], sequences: Sequences
) -> Result:
    """Calls `function` on the sequences cut to the narrowest of a few static widths that fits.

    The widths are shares of the `usual` most tokens, so room beyond that costs no time.
    """

    def at(width: int) -> Result:
        return function(sequences._replace(tokens=resize(sequences.tokens, width)))

    full, shape = sequences.tokens.capacity, decoder.architecture
    narrowest = max(_NARROWEST, _WORTH_COMPILING / (shape.layers * shape.width))
    shares = {_WIDTH_STEP * math.ceil(min(usual, full) * x / _WIDTH_STEP) for x in _WIDTH_SHARES}
    widths = [*sorted(width for width in shares if narrowest <= width < full), full]
    index = jnp.sum(sequences.tokens.length.max() > jnp.array(widths))
    return jax.lax.switch(index, [functools.partial(at, width) for width in widths])


def run_prefixes(decoder: Decoder, params: Params, prefixes: Tokens) -> KeysAndValues:
    cache = decoder.run(params, prefixes)[1]
    return cache.keys, cache.values


def hidden_states(
    decoder: Decoder, params: Params, sequences: Sequences, prefix: KeysAndValues | None = None
) -> Float[Array, "row position width"]:
    """`prefix` is the result of `run_prefixes`, if it is at hand. Gradients flow back into it."""
    prefix = prefix or run_prefixes(decoder, params, sequences.prefixes)
    return decoder.run(params, sequences.tokens, Cache(*prefix, sequences.prefixes.length))[0]


def reply_values(head: Params, hidden: Array, sequences: Sequences) -> Array:
    """The value before each reply token, `[row, turn, token]`."""
    return _rows_at(heads.values(head, hidden), sequences.positions) * sequences.replies.mask


@jax.named_scope("output_head")
def _reply_log_probs(
    params: Params, hidden: Array, sequences: Sequences, vocab_size: int, temperature: float
) -> tuple[Array, Array]:
    replies = sequences.replies
    rows, turns, reply_capacity = replies.data.shape
    most = min(turns * reply_capacity, hidden.shape[1])
    logits = -(-rows // row_shards()) * most * len(params["embedding"])
    chunks = min(most, -(-logits // LOGITS_PER_CHUNK))
    capacity = -(-most // chunks) * chunks
    # Each row's reply tokens go side by side, so that the chunks at the end are empty.
    targets = flatten(replies, capacity)
    hidden = _rows_at(hidden, flatten(Span(sequences.positions, replies.length), capacity).data)

    def score(hidden: Array, targets: Array) -> tuple[Array, Array]:
        log_probs = heads.next_token_log_probs(params, hidden, vocab_size, temperature)
        return heads.log_prob_and_entropy(log_probs, targets)

    scores = (
        score(hidden, targets.data) if chunks == 1 else _chunked(score, hidden, targets, chunks)
    )
    starts = jnp.cumsum(replies.length, -1) - replies.length
    slots = starts[..., None] + jnp.arange(reply_capacity)
    log_probs, entropies = (jnp.where(replies.mask, _rows_at(x, slots), 0.0) for x in scores)
    return log_probs, entropies


def _chunked(
    score: Callable[[Array, Array], tuple[Array, Array]], hidden: Array, targets: Tokens, count: int
) -> tuple[Array, Array]:
    """Holds the logits of one chunk at a time, in the backward pass too, and skips empty chunks."""

    @jax.checkpoint
    def score_chunk(chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        hidden, targets, mask = chunk
        skip = jnp.zeros(mask.shape), jnp.zeros(mask.shape)
        return jax.lax.cond(mask.any(), lambda: score(hidden, targets), lambda: skip)

    rows = len(hidden)
    chunks = tuple(
        x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)
        for x in (hidden, targets.data, targets.mask)
    )
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(rows, -1), jax.lax.map(score_chunk, chunks)
    )


def _rows_at(x: Array, indices: Array) -> Array:
    return jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(x, indices)
