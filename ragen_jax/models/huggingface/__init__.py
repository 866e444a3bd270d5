"""Hugging Face checkpoints, read without PyTorch."""

from ragen_jax.models.huggingface.config import read_architecture
from ragen_jax.models.huggingface.files import locate_model
from ragen_jax.models.huggingface.weights import load_params

__all__ = ["load_params", "locate_model", "read_architecture"]
