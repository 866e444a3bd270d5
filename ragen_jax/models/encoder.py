"""A sentence encoder: BERT, whose last hidden states are averaged over a text."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from ragen_jax.models.decoder import Params
from ragen_jax.text.span import Text
from ragen_jax.text.wordpiece import WordPiece

MOST_TOKENS = 256  # where sentence-transformers cuts a text for the MiniLM models


@struct.dataclass
class SentenceEncoder:
    """The weights have transformers' names. It is never trained."""

    tokenizer: WordPiece
    embeddings: Params
    layers: Params  # stacked
    heads: int = struct.field(pytree_node=False)
    epsilon: float = struct.field(pytree_node=False)

    @jax.named_scope("sentence_encoder")
    def embed(self, text: Text) -> Float[Array, " width"]:
        """One text, as a vector of length 1."""
        tables, positions = self.embeddings, self.embeddings["position_embeddings.weight"]
        tokens = self.tokenizer.encode(text, min(MOST_TOKENS, len(positions), text.capacity + 2))

        def run_layer(x: Array, layer: Params) -> tuple[Array, None]:
            query, key, value = (
                _linear(layer, f"attention.self.{name}", x).reshape(len(x), self.heads, -1)
                for name in ("query", "key", "value")
            )
            mixed = jax.nn.dot_product_attention(query, key, value, mask=tokens.mask)
            x += _linear(layer, "attention.output.dense", mixed.reshape(x.shape))
            x = self._normed(layer, "attention.output.LayerNorm", x)
            inner = jax.nn.gelu(_linear(layer, "intermediate.dense", x), approximate=False)
            x += _linear(layer, "output.dense", inner)
            return self._normed(layer, "output.LayerNorm", x), None

        x = tables["word_embeddings.weight"][tokens.data] + positions[: tokens.capacity]
        x = self._normed(tables, "LayerNorm", x + tables["token_type_embeddings.weight"][0])
        pooled = jax.lax.scan(run_layer, x, self.layers)[0].sum(0, where=tokens.mask[:, None])
        return pooled / jnp.linalg.norm(pooled)

    def _normed(self, weights: Params, name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=self.epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _linear(weights: Params, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
