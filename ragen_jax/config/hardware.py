"""The settings that `auto` leaves to the device."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_GATHERED_SHARE = 0.25  # of a device's memory


def compute_dtype(device: jax.Device) -> DTypeLike:
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        native = description.exists() and "bf16" in description.read_text()
    else:
        native = (_nvidia_generation(device) or 8) >= 8
    return jnp.dtype("bfloat16" if native else "float32")


def attention_kernel(device: jax.Device, dtype: DTypeLike, head_dim: int) -> str | None:
    if device.platform == "tpu" and head_dim % 64 == 0:
        return "splash"
    suits_cudnn = dtype == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
    return "cudnn" if suits_cudnn and (_nvidia_generation(device) or 0) >= 8 else None


def has_room_for(device: jax.Device, weight_bytes: int) -> bool:
    """A CPU reports no limit, and is taken to have room."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit is None or weight_bytes <= _GATHERED_SHARE * limit


def _nvidia_generation(device: jax.Device) -> int | None:
    """The major compute capability. TPUs and AMD's cards report no such number."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None
