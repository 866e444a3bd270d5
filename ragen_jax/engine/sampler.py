"""Prefilling a prompt, and sampling one reply, for every row."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key

from ragen_jax.engine.context import KVContext
from ragen_jax.engine.scanned import Scanned
from ragen_jax.engine.subset import Subset
from ragen_jax.engine.unrolled import Unrolled
from ragen_jax.models import heads
from ragen_jax.models.decoder import Params
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Tokens, cut

Decoding: TypeAlias = Scanned | Unrolled


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off


class Generation(NamedTuple):
    """Log-probs and entropies are the policy's at the temperature (1 if greedy), before top-p/k."""

    tokens: Tokens
    log_probs: Float[Array, "rows token"]
    entropies: Float[Array, "rows token"]
    stopped: Bool[Array, " rows"]  # by its own text, not by the cap
    hidden_sums: Float[Array, "rows width"]  # of the last hidden states that chose the tokens


def choose(log_probs: Float[Array, " vocab"], key: Key[Array, ""], sampling: Sampling) -> Array:
    """Draws one id. Top-k applies first, then top-p to what is left. Both keep a tie whole."""
    if sampling.temperature == 0:
        return jnp.argmax(log_probs)
    if sampling.top_k:
        log_probs = _likeliest(log_probs, jnp.ones_like(log_probs), sampling.top_k)
    if sampling.top_p < 1:
        probs = jnp.exp(log_probs)
        log_probs = _likeliest(log_probs, probs, sampling.top_p * probs.sum())
    return _draw(log_probs, key)


def _likeliest(log_probs: Float[Array, " vocab"], weights: Array, total: ArrayLike) -> Array:
    """Keeps the fewest likeliest ids whose weights reach `total`, without a sort.

    Floats of one sign are in the order of their bits, so the threshold is found bit by bit.
    """
    surprise, threshold = jnp.abs(log_probs).view(jnp.int32), jnp.int32(0)
    for bit in reversed(range(31)):
        reached = jnp.sum(weights, where=surprise < (threshold | 1 << bit)) >= total
        threshold = jnp.where(reached, threshold, threshold | 1 << bit)
    return jnp.where(surprise <= threshold, log_probs, -jnp.inf)


def _draw(log_probs: Float[Array, " vocab"], key: Key[Array, ""]) -> Array:
    """Draws a block of ids and then an id in it: exact, for 2 sqrt(vocab) random numbers."""
    side = math.isqrt(len(log_probs) - 1) + 1
    padded = jnp.pad(log_probs, (0, side**2 - len(log_probs)), constant_values=-jnp.inf)
    blocks, noise = padded.reshape(side, side), jax.random.gumbel(key, (2, side))
    block = jnp.argmax(jnp.log(jnp.exp(blocks).sum(-1)) + noise[0])
    return block * side + jnp.argmax(blocks[block] + noise[1])


@jax.named_scope("prefill")
def prefill(
    decoding: Decoding, weights: Params, tokens: Tokens, prefix: Any, cache: Any, chunk: int
) -> Any:
    """Adds `tokens` chunk by chunk, as far as the longest row. The cache needs `chunk` to spare."""

    def add_chunk(cache: Any, work: tuple[Tokens, Array]) -> tuple[Any, tuple[Tokens, Array]]:
        tokens, fed = work
        piece = cut(tokens, fed, tokens.length, chunk)
        return decoding.run(weights, piece, prefix, cache)[1], (tokens, fed + chunk)

    work = tokens, jnp.zeros_like(tokens.length)
    return decoding.while_any(lambda x: x[1] < x[0].length, add_chunk, cache, work)[0]


@jax.named_scope("prefill")
def prefill_in_blocks(
    decoding: Decoding, weights: Params, tokens: Tokens, context: KVContext
) -> Any:
    """The same for `context.block` rows at a time, longest first. Rows with no tokens never run."""

    def add_block(loop: tuple[Any, Array]) -> tuple[Any, Array]:
        cache, left = loop
        subset = Subset.covering(left, context.block)
        own = subset.take(Tokens(tokens.data, left))
        prefix, narrow = decoding.narrowed(subset, context.prefix, cache)

        def add_chunk(index: Array, narrow: Any) -> Any:
            piece = cut(own, index * context.chunk, own.length, context.chunk)
            return decoding.run(weights, piece, prefix, narrow)[1]  # type: ignore[arg-type]

        narrow = jax.lax.fori_loop(0, -(-own.length.max() // context.chunk), add_chunk, narrow)
        return cache.with_rows(subset, narrow), subset.put(left, jnp.zeros_like(own.length))

    return jax.lax.while_loop(lambda x: x[1].any(), add_block, (context.cache, tokens.length))[0]


class _Writing(NamedTuple):
    keys: Key[Array, " rows"]
    max_new_tokens: Int[Array, " rows"]
    newest: Int[Array, " rows"]
    stop_state: Int[Array, " rows"]
    reply: Generation

    def running(self) -> Bool[Array, " rows"]:
        return ~self.reply.stopped & (self.reply.tokens.length < self.max_new_tokens)


@jax.named_scope("sample")
def generate(
    decoding: Decoding,
    weights: Params,
    context: KVContext,
    *,
    codec: Codec,
    keys: Key[Array, " rows"],
    max_new_tokens: Int[Array, " rows"],
    max_reply: int,
    sampling: Sampling,
) -> tuple[KVContext, Generation]:
    """See `Engine.generate`."""
    network, stop_seen = decoding.network, len(codec.stop_table) - 1

    def add_token(prefix: Any, cache: Any, rows: _Writing) -> tuple[Any, _Writing]:
        active, reply, written = rows.running(), rows.reply, rows.reply.tokens.length
        newest = Tokens(rows.newest[:, None], active.astype(jnp.int32))
        hidden, cache = decoding.decode(weights, newest, prefix, cache)
        logits = network.logits(heads.output_head(weights), hidden[:, 0])
        log_probs = heads.next_token_log_probs(logits, codec.vocab_size, sampling.temperature or 1)
        keys = jax.vmap(jax.random.fold_in)(rows.keys, written)
        token = jax.vmap(lambda row, key: choose(row, key, sampling))(log_probs, keys)
        log_prob, entropy = heads.log_prob_and_entropy(log_probs, token)
        stop_state = codec.stop_table[rows.stop_state, token].astype(jnp.int32)

        def record(buffer: Array, column: Array) -> Array:
            here = active[:, None] & (jnp.arange(max_reply) == written[:, None])
            return jnp.where(here, column[:, None], buffer)

        reply = Generation(
            Tokens(record(reply.tokens.data, token), written + active),
            record(reply.log_probs, log_prob),
            record(reply.entropies, entropy),
            reply.stopped | (active & (codec.is_end[token] | (stop_state == stop_seen))),
            reply.hidden_sums + jnp.where(active[:, None], hidden[:, 0], 0),
        )
        token = jnp.where(active, token, rows.newest)
        return cache, rows._replace(newest=token, stop_state=stop_state, reply=reply)

    counts, blank = jnp.zeros_like(max_new_tokens), jnp.zeros((len(keys), max_reply))
    sums = jnp.zeros((len(keys), network.architecture.width))
    nothing = Generation(Tokens(blank.astype(jnp.int32), counts), blank, blank, counts > 0, sums)
    rows = _Writing(keys, max_new_tokens, context.newest, counts, nothing)
    cache, rows = decoding.decode_while_any(_Writing.running, add_token, context, rows)
    return replace(context, cache=cache, newest=rows.newest), rows.reply
