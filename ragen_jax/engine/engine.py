"""The one interface to the model: prefill, generate, score and differentiate.

Nothing above it knows of caches, padding, shards or platforms. Its methods are pure, and are
traced inside the caller's program, under that program's mesh.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Key

from ragen_jax.engine import logits, sampler
from ragen_jax.engine.backward import Backward, Hidden, Loss
from ragen_jax.engine.batching import (
    MicroBatch,
    PrefixGroup,
    Schedule,
    Sequences,
    fold_prefix_groups,
    rows_at,
    static_widths,
)
from ragen_jax.engine.cache import Cache, empty_cache
from ragen_jax.engine.compaction import FEWEST_ROWS
from ragen_jax.engine.context import ContextSize, KVContext
from ragen_jax.engine.forward import Prefix, forward
from ragen_jax.engine.network import Network
from ragen_jax.engine.sampler import Decoding, Generation, Sampling
from ragen_jax.engine.scanned import Scanned
from ragen_jax.engine.unrolled import Unrolled
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.models.heads import ValueHead
from ragen_jax.sharding import PyTree, by_shard, constrain, constrain_weights
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Tokens, concatenate, cut, resize, take

_BLOCKS = 8  # of a device's rows, under a window


@dataclass(frozen=True)
class Engine:
    network: Network
    gathers_weights: bool = False  # once in `prepare`, instead of in every layer of every token

    @property
    def decoder(self) -> Decoder:
        """The Flax module that defines the weights."""
        return self.network.decoder

    @property
    def decoding(self) -> Decoding:
        """The form of decoding that suits the platform."""
        network, tuning = self.network, self.network.tuning
        if tuning.unrolls_layers:
            return Unrolled(network)
        return Scanned(network, () if network.is_small else tuning.shrink_by)

    def cache_bytes(self, rows: int, groups: int, size: ContextSize) -> int:
        """For so many rows and groups, with the longest short copy that decoding makes."""
        return self.decoding.slots_held(rows, groups, size) * self.network.slot_bytes

    def for_inference(self, params: Params) -> Params:
        """Weights that stand in for `params` where no gradient is wanted, in the compute type."""
        return constrain_weights(self.network.fused(params))

    def prepare(self, params: Params) -> Params:
        """The weights that `prefill` and `generate` take. Make them once a rollout."""
        return self._placed(self.decoding.arrange(self.network.fused(params)))

    def open_context(
        self,
        params: Params,
        system_prefixes: Tokens,
        prefix_of_group: Int[Array, " groups"],
        prompts: Tokens,
        *,
        group_size: int,
        size: ContextSize,
    ) -> tuple[KVContext, Int[Array, " rows"]]:
        """Prefills each system prefix once, and each group's first prompt once.

        Also returns how many tokens of its prompt each row has: all of them, unless its group's
        prefix outgrew `size.max_prefix`.
        """
        scanned, max_prefix, chunk = Scanned(self.network), size.max_prefix, size.chunk
        prefix_chunk = max(chunk, min(self.network.tuning.prefix_chunk, max_prefix))
        prefix = empty_cache(self.network, len(system_prefixes.length), max_prefix + prefix_chunk)
        _, prefix = scanned.run(params, system_prefixes, None, prefix)
        keys, values = constrain([x[prefix_of_group] for x in prefix[:2]], "rows", None, "heads")
        length = take(system_prefixes, prefix_of_group).length

        # The last token is left to each row, whose first reply token it predicts.
        shared = jnp.minimum(prompts.length - 1, max_prefix - length)
        prefix, tokens = Cache(keys, values, length), cut(prompts, 0, shared)
        prefix = sampler.prefill(scanned, params, tokens, None, prefix, prefix_chunk)
        keys, values = (x[:, :, :, :max_prefix] for x in prefix[:2])

        newest = jnp.repeat(cut(prompts, shared, shared + 1, 1).data[:, 0], group_size)
        opened, cache = self.decoding.open(Cache(keys, values, prefix.length), len(newest), size)
        block = self._block(by_shard(newest).shape[1], chunk) if size.rewinds else 0
        return KVContext(opened, cache, newest, chunk, block), jnp.repeat(shared + 1, group_size)

    def prefill(self, weights: Params, context: KVContext, tokens: Tokens) -> KVContext:
        """Appends `tokens` to each row. A row with none is left as it is."""
        newest = Tokens(context.newest[:, None], jnp.ones_like(tokens.length))
        pending = concatenate([newest, tokens])
        fed = Tokens(pending.data, tokens.length)
        if context.block:
            cache = sampler.prefill_in_blocks(self.decoding, weights, fed, context)
        else:
            cache = sampler.prefill(
                self.decoding, weights, fed, context.prefix, context.cache, context.chunk
            )
        last = cut(pending, tokens.length, pending.length, 1).data[:, 0]
        return replace(context, cache=cache, newest=last)

    def generate(
        self,
        weights: Params,
        context: KVContext,
        *,
        codec: Codec,
        keys: Key[Array, " rows"],
        max_new_tokens: Int[Array, " rows"],
        max_reply: int,
        sampling: Sampling,
    ) -> tuple[KVContext, Generation]:
        """Samples until every row has written the stop text, ended its turn or reached its cap.

        A row with 0 `max_new_tokens` is left alone. None may have more than `max_reply`.
        """
        return sampler.generate(
            self.decoding,
            weights,
            context,
            codec=codec,
            keys=keys,
            max_new_tokens=max_new_tokens,
            max_reply=max_reply,
            sampling=sampling,
        )

    def log_probs(
        self,
        params: Params,
        hidden: Hidden,
        sequences: Sequences,
        *,
        vocab_size: int,
        temperature: float,
    ) -> logits.Scores:
        """The log-probability and the entropy at each reply token, `[row, turn, token]`."""
        return logits.reply_log_probs(
            self.network, params, hidden, sequences, vocab_size=vocab_size, temperature=temperature
        )

    def values(self, head: Params, hidden: Hidden, sequences: Sequences) -> Array:
        """The value before each reply token, `[row, turn, token]`."""
        values = cast(Array, ValueHead().apply({"params": head}, hidden))
        return rows_at(values, sequences.positions) * sequences.replies.mask

    def map(
        self,
        function: Callable[[Hidden, Sequences], Array],
        params: Params,
        batch: Sequences,
        *,
        schedule: Schedule,
        wanted: Bool[Array, " row"],
        default: Array,
    ) -> Array:
        """`function` of the hidden states for the `wanted` rows, and `default` for the rest."""

        def fill_group(group: PrefixGroup, whole: Array) -> Array:
            prefix = forward(self.network, params, group.prefixes).prefix

            def fill(micro_batch: MicroBatch, whole: Array) -> Array:
                hidden = forward(self.network, params, micro_batch.sequences.tokens, prefix).hidden
                return micro_batch.put(whole, function(hidden, micro_batch.sequences))

            return group.fold(fill, whole)

        return fold_prefix_groups(self.network, schedule, batch, wanted, fill_group, default)

    def value_and_grad(
        self,
        loss: Loss,
        params: PyTree,
        batch: Sequences,
        data: PyTree,
        *,
        trunks: Callable[[PyTree], Mapping[str, Params]],
        schedule: Schedule,
        wanted: Bool[Array, " row"],
        sums: PyTree,
        gradients: PyTree = None,
    ) -> tuple[PyTree, PyTree]:
        """Adds the sums of `loss` on the `wanted` rows to `sums`, its gradient to `gradients`.

        `trunks` names the decoders that `params` make, and `data` has a row for each of the
        batch. A padding row has no reply token, and zeros for its data.
        """
        backward = Backward(self.network, loss, trunks, params, data)
        totals = sums, gradients or constrain_weights(optax.tree.zeros_like(params))
        return fold_prefix_groups(self.network, schedule, batch, wanted, backward.add_group, totals)

    def continuation_scorer(
        self, params: Params, *, vocab_size: int, temperature: float, chunk: int
    ) -> Callable[[Tokens, Tokens], Float[Array, "row token"]]:
        """A function from one prompt and many continuations to their tokens' log-probabilities."""
        network, scanned = self.network, Scanned(self.network)
        weights = self._placed(network.fused(params))

        def score(prompt: Tokens, continuations: Tokens) -> Array:
            # The prompt's last token runs with each continuation, whose first token it predicts.
            head = cut(prompt, 0, prompt.length - 1)
            last = cut(prompt, head.length, prompt.length, 1)
            size = max(chunk, min(network.tuning.prefix_chunk, prompt.capacity))
            blank = empty_cache(network, 1, prompt.capacity + size)
            cache = sampler.prefill(scanned, weights, head, None, blank, size)
            prefix = Prefix(cache.keys.swapaxes(0, 1), cache.values.swapaxes(0, 1), cache.length)
            fed = cut(concatenate([last, continuations]), 0, continuations.length)
            replies = constrain(jax.tree.map(lambda x: x[:, None], continuations), "rows")
            positions = jnp.broadcast_to(jnp.arange(replies.capacity), replies.data.shape)

            def at(width: int) -> Array:
                sequences = Sequences(head, resize(fed, width), replies, positions)
                hidden = forward(network, weights, sequences.tokens, prefix).hidden
                log_probs, _ = self.log_probs(
                    weights, hidden, sequences, vocab_size=vocab_size, temperature=temperature
                )
                return log_probs[:, 0]

            widths = static_widths(network, replies.capacity, replies.capacity)
            index = jnp.sum(fed.length.max() > jnp.array(widths))
            return jax.lax.switch(index, [functools.partial(at, width) for width in widths])

        return score

    def _block(self, rows: int, chunk: int) -> int:
        """How many of a device's `rows` to prefill at a time; 0 if it takes all to fill a pass."""
        block = max(FEWEST_ROWS, -(-rows // _BLOCKS), self.network.tuning.pass_tokens // chunk)
        return -(-rows // (rows // block)) if rows >= 2 * block else 0

    def _placed(self, weights: Params) -> Params:
        # Pinned twice, so that the weights are cast before they are sent.
        return constrain_weights(constrain_weights(weights), gathered=self.gathers_weights)
