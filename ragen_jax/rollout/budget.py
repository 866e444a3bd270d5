"""How many tokens each part of an episode may take."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.engine.context import ContextSize
from ragen_jax.rollout.context import Context


@dataclass(frozen=True)
class TokenBudget:
    """Static token counts. The context holds `prefix + suffix` tokens."""

    prefix: int  # room for what a group shares: the system prefix and the first prompt
    suffix: int  # room for the rest of each episode
    reply: int  # the most tokens in one reply
    chunk: int  # tokens prefilled at a time
    context: Context  # under a window, `suffix` is room for one turn's whole prompt and its reply
    worst_case: int  # the context that the longest messages seen and full replies would take
    epilogue: int = 0  # further room in the cache, for what a method asks after the last turn

    @property
    def usual_suffix(self) -> int:
        """The most of `suffix` that an episode is expected to fill."""
        return self.worst_case - self.prefix

    @property
    def context_size(self) -> ContextSize:
        """What the engine sizes its cache by."""
        length, rewinds = self.suffix + self.epilogue, self.context.windowed
        return ContextSize(self.prefix, length, self.usual_suffix, self.chunk, rewinds)

    def shared_length(self, system_length: Array, first_prompt_length: Array) -> Array:
        """How many of an episode's first tokens run once for its group."""
        if self.context.windowed:  # the cache is rewound to the system prefix at every turn
            return system_length
        # The last token is left to each episode, whose first reply token it predicts.
        return jnp.minimum(system_length + first_prompt_length - 1, self.prefix)

    def has_room(self, system_length: Array, first_prompt_length: Array) -> Array:
        """Whether a whole first reply fits after these."""
        shared = self.shared_length(system_length, first_prompt_length)
        return system_length + first_prompt_length - shared + self.reply <= self.suffix
