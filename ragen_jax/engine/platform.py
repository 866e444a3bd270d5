"""All that differs between CPU, GPU and TPU. It is read from the mesh's devices."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ragen_jax import distributed
from ragen_jax.engine.products import Products

_MEMORY_STEP = 2**28
_COMPILER_OPTIONS: dict[str, dict[str, str | bool]] = {
    # By default it starts all that it can, and so holds further sets of gradients.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    # cuBLAS takes every product. XLA's own must be compiled and tuned, and add kernels to a token.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


@dataclass(frozen=True)
class Tuning:
    """Choices that change speed and memory, and no result. Each runs on any platform."""

    products: Products
    holds_bits: bool  # of large bfloat16 arrays; see `storage`
    unrolls_layers: bool  # in decoding: `unrolled` in place of `scanned`
    attention_block: int  # queries and keys that meet at a time, without a cache
    cache_block: int  # slots read at a time, where a loop reads only the filled ones
    fewest_cache_blocks: int  # with 1, a small cache is read whole and needs no loop
    prefix_chunk: int  # the fewest tokens of a prefix to run at a time
    pass_tokens: int  # with fewer at a time, a prefill would leave the device idle
    shrink_by: tuple[int, ...]  # a scanned batch shrinks by these factors as its rows finish
    width_shares: tuple[float, ...]  # of an episode's usual tokens: static widths to pad to
    narrow_share: float  # of the room for an episode: no width lies between this and all of it
    micro_batch_tokens: int  # on a device; more would be no faster
    logits_per_chunk: int  # on a device
    # A model with fewer activations a token than this does not repay compiling further sizes.
    worth_compiling: int = 2**12

    def block_of(self, capacity: int) -> int:
        return min(self.cache_block, -(-capacity // self.fewest_cache_blocks))


TUNINGS = {
    # Loops and conditionals are free, and every padded or finished row costs its arithmetic.
    "cpu": Tuning(
        products=Products(for_cpu=True),
        holds_bits=True,
        unrolls_layers=False,
        attention_block=192,
        cache_block=128,
        fewest_cache_blocks=4,
        prefix_chunk=1,
        pass_tokens=64,
        shrink_by=(2, 16),
        width_shares=(1 / 4, 3 / 8, 1 / 2, 3 / 4, 1),
        narrow_share=1,
        micro_batch_tokens=1024,
        logits_per_chunk=2**26,
    ),
    # The host waits at every loop of unknown length and every conditional, and launches count.
    "accelerator": Tuning(
        products=Products(for_cpu=False),
        holds_bits=False,
        unrolls_layers=True,
        attention_block=512,
        cache_block=512,
        fewest_cache_blocks=1,
        prefix_chunk=512,
        pass_tokens=2048,
        shrink_by=(),
        width_shares=(1,),
        narrow_share=1 / 2,
        micro_batch_tokens=2**15,
        logits_per_chunk=2**27,
    ),
}


@dataclass(frozen=True)
class Platform:
    name: str = "cpu"  # or "gpu" or "tpu"
    memory: int | None = None  # the bytes that JAX may use on a device; a CPU states none
    has_bfloat16: bool = False
    kernel: str | None = None  # of `kernels.KERNELS`

    @property
    def tuning(self) -> Tuning:
        return TUNINGS["cpu" if self.name == "cpu" else "accelerator"]

    @property
    def compute_type(self) -> DTypeLike:
        return jnp.dtype("bfloat16" if self.has_bfloat16 else "float32")

    @property
    def cache_type(self) -> DTypeLike:
        """A GPU without bfloat16 has float16, which holds keys and values more exactly still."""
        lacks_bfloat16 = self.name == "gpu" and not self.has_bfloat16
        return jnp.dtype("float16") if lacks_bfloat16 else self.compute_type

    @property
    def compiler_options(self) -> dict[str, str | bool]:
        """For a training step. One that XLA_FLAGS names is left to it."""
        options = _COMPILER_OPTIONS.get(self.name, {})
        return {k: x for k, x in options.items() if k not in os.environ.get("XLA_FLAGS", "")}

    def kernel_for(self, dtype: DTypeLike, head_dim: int) -> str | None:
        """Both kernels multiply in bfloat16, so float32 gets neither."""
        suits = {"cudnn": head_dim % 8 == 0 and head_dim <= 128, "splash": head_dim % 64 == 0}
        return self.kernel if self.kernel and suits[self.kernel] and dtype == jnp.bfloat16 else None

    def has_room_for(self, size: int, share: float) -> bool:
        """Whether `size` bytes are at most this `share` of a device's memory."""
        return self.memory is None or size <= share * self.memory


def platform_of(mesh: Mesh) -> Platform:
    """The same on every process: its memory is that of the smallest device."""
    platform = describe(mesh.local_devices[0])
    if platform.memory is None:
        return platform
    # Shapes follow from the memory, and every host must plan the same program.
    return replace(
        platform, memory=distributed.least(platform.memory // _MEMORY_STEP) * _MEMORY_STEP
    )


def describe(device: jax.Device) -> Platform:
    """What one real device can do."""
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        return Platform(has_bfloat16=description.exists() and "bf16" in description.read_text())
    memory = (device.memory_stats() or {}).get("bytes_limit")
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if device.platform == "tpu":
        return Platform("tpu", _rounded(memory), has_bfloat16=True, kernel="splash")
    if major.isdigit():
        return nvidia_platform(int(major), memory)
    return Platform("gpu", _rounded(memory), has_bfloat16=True)  # AMD's have names like gfx942


def nvidia_platform(major_capability: int, memory: int | None) -> Platform:
    """A card by its compute capability and its bytes. From Ampere on it has bfloat16 and cuDNN."""
    from_ampere_on = major_capability >= 8
    return Platform("gpu", _rounded(memory), from_ampere_on, "cudnn" if from_ampere_on else None)


def _rounded(memory: int | None) -> int | None:
    """Like devices report slightly different limits, which should give the same program."""
    return memory and memory // _MEMORY_STEP * _MEMORY_STEP
