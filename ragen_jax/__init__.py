"""Multi-turn reinforcement learning for language-model agents, as one compiled JAX program.

The command line, the config keys and the names exported here are public; docs/api.md lists the
few others. The rest is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ragen_jax.errors import InputError

if TYPE_CHECKING:
    from ragen_jax.api import (
        Comparison,
        Evaluation,
        Policy,
        compare,
        evaluate,
        export,
        load_module,
        load_policy,
        register_environment,
        train,
        write_report,
    )
    from ragen_jax.config.choosing import load_config, make_config

__all__ = [
    "Comparison",
    "Evaluation",
    "InputError",
    "Policy",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "load_module",
    "load_policy",
    "make_config",
    "register_environment",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """On first use, so that settings and the processes of host environments need no JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'ragen_jax' has no attribute {name!r}")
    module = "config.choosing" if name.endswith("_config") else "api"
    return getattr(importlib.import_module(f"ragen_jax.{module}"), name)
