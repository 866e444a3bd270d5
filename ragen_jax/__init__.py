"""Multi-turn reinforcement learning for language-model agents, as one compiled JAX program.

The command line, the config keys and the names exported here are public. The rest is internal.
"""

from ragen_jax.errors import InputError

__all__ = ["InputError"]
