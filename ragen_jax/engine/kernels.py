"""The accelerators' attention kernels, which take plain causal sequences, and a window."""

import contextlib
import functools
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ragen_jax.errors import InputError, is_out_of_memory
from ragen_jax.models.window import Window
from ragen_jax.sharding import on_each_device

TILE = 128  # both kernels work on multiples of it


def _cudnn(window: int | None, queries: Array, keys: Array, values: Array) -> Array:
    inputs = (x.swapaxes(1, 2) for x in (queries, keys, values))
    sides = (window - 1, 0) if window else None
    attended = jax.nn.dot_product_attention(
        *inputs, scale=1.0, is_causal=True, local_window_size=sides, implementation="cudnn"
    )
    return attended.swapaxes(1, 2)


def _splash(window: int | None, queries: Array, keys: Array, values: Array) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, heads, tokens, _ = queries.shape
    block = next(size for size in (4 * TILE, 2 * TILE, TILE) if tokens % size == 0)
    square = tokens, tokens
    mask = splash.LocalMask(square, (window - 1, 0), 0) if window else splash.CausalMask(square)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
    )
    return jax.vmap(kernel)(queries, keys, values)


KERNELS = {"cudnn": _cudnn, "splash": _splash}


def attend(
    kernel: str,
    queries: Float[Array, "rows heads tokens head_dim"],
    keys: Float[Array, "rows kv_heads tokens head_dim"],
    values: Float[Array, "rows kv_heads tokens head_dim"],
    prefix: tuple[Array, Array, Array] | None,
    window: Window | None,
) -> Array:
    """`prefix` is keys, values and lengths, each of which serves a run of adjacent rows.

    Laying a row's own keys right after those of its prefix makes it a plain causal sequence.
    """
    rows, _, tokens, _ = queries.shape
    prefix = prefix or (keys[:, :, :0], values[:, :, :0], jnp.zeros(rows, jnp.int32))
    *before, starts = (jnp.repeat(x, rows // len(x), axis=0) for x in prefix)
    whole = -(-(before[0].shape[2] + tokens) // TILE) * TILE

    @jax.vmap
    def join(first: Array, own: Array, start: Array) -> Array:
        padded = jnp.pad(first, [(0, 0), (0, whole - first.shape[1]), (0, 0)])
        return jax.lax.dynamic_update_slice_in_dim(padded, own, start, axis=1)

    pairs = zip([queries[:, :, :0], *before], [queries, keys, values], strict=True)
    joined = [join(first, own, starts) for first, own in pairs]
    try:
        attended = _run(kernel, joined, window)
    except (NotImplementedError, RuntimeError, ValueError) as error:  # its checks of the device
        raise _failure(error) from error
    return jax.vmap(lambda x, at: jax.lax.dynamic_slice_in_dim(x, at, tokens, 1))(attended, starts)


def _run(kernel: str, inputs: list[Array], window: Window | None) -> Array:
    """A kernel's window is static, so a scan over layers of both kinds chooses between two."""

    def under(size: int | None) -> Array:
        return on_each_device(functools.partial(KERNELS[kernel], size), inputs, "rows", "heads")

    if window is None or window.size >= inputs[0].shape[2]:
        return under(None)
    if window.applies is None:
        return under(window.size)
    return jax.lax.cond(window.applies, lambda: under(window.size), lambda: under(None))


@contextlib.contextmanager
def explaining_kernels(kernel: str | None) -> Iterator[None]:
    """A kernel can also fail later, when it is lowered, compiled or run."""
    try:
        yield
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        named = re.search("cudnn|fmha|mosaic|pallas|splash", str(error), re.IGNORECASE)
        from_kernel = kernel and (named or any("pallas" in Path(file).parts for file in files))
        if not from_kernel or isinstance(error, InputError | OSError) or is_out_of_memory(error):
            raise
        raise _failure(error) from error


def _failure(error: Exception) -> InputError:
    cause = str(error).partition("\n")[0][:200]
    return InputError(
        f"The fused attention kernel failed on this device ({cause}). Set model.attention=xla to "
        "use XLA's attention, which gives the same results."
    )
