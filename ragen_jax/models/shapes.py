"""The shapes of Qwen2.5, for dry runs and benchmarks on a machine that cannot download it."""

from ragen_jax.models.architecture import Architecture


def _qwen(vocab: int, width: int, layers: int, heads: int, kv_heads: int, mlp: int) -> Architecture:
    sizes = vocab, width, layers, heads, kv_heads, width // heads, mlp
    return Architecture(
        *sizes,
        rope_theta=1e6,
        tied_head=width <= 2048,
        qkv_bias=True,
        family="qwen2",
        positions=32_768,
    )


SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": _qwen(151_936, 896, 24, 14, 2, 4864),
    "Qwen/Qwen2.5-1.5B-Instruct": _qwen(151_936, 1536, 28, 12, 2, 8960),
    "Qwen/Qwen2.5-3B-Instruct": _qwen(151_936, 2048, 36, 16, 2, 11_008),
    "Qwen/Qwen2.5-7B-Instruct": _qwen(152_064, 3584, 28, 28, 4, 18_944),
}

# A built-in tokenizer of this size takes about as many tokens for a Sokoban turn as a real one.
STAND_IN_VOCABULARY = 300
