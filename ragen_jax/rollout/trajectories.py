"""What a rollout records, laid out `[episode, turn, token]`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ragen_jax.envs.base import Grounding
from ragen_jax.sharding import PyTree
from ragen_jax.text.span import Text, Tokens


class Dialogue(NamedTuple):
    """Every id of an episode: its system prefix, then a prompt and a reply for each turn it played.

    Under a window each prompt follows that prefix directly, and repeats the turns that it shows.
    """

    system_prefixes: Tokens  # [episode]: the system prompt and the first user header
    prompts: Tokens  # [episode, turn]: all that comes between two replies
    replies: Tokens  # [episode, turn]: the sampled ids, the only trainable ones


class Turns(NamedTuple):
    """Zero or false at turns that were not played."""

    log_probs: Float[Array, "episode turn token"]
    entropies: Float[Array, "episode turn token"]
    rewards: Float[Array, "episode turn"]
    penalties: Float[Array, "episode turn"]
    valid: Bool[Array, "episode turn"]
    effective: Bool[Array, "episode turn"]
    cut: Bool[Array, "episode turn"]  # the reply ran out of tokens
    state_hashes: UInt32[Array, "episode turn"]  # of the state that the turn started from
    think_lengths: Int[Array, "episode turn"]  # the reasoning is this many leading reply tokens
    grounding: Grounding
    messages: Text  # what the environment said before each reply
    actions: Text  # those that ran, split by the separator


class Trajectories(NamedTuple):
    """One batch of episodes. Those of a group are adjacent."""

    dialogue: Dialogue
    turns: Turns
    success: Bool[Array, " episode"]
    num_actions: Int[Array, " episode"]
    truncated: Bool[Array, " episode"]  # ended because the context was full
    too_long: Bool[Array, " episode"]  # its start leaves no room for a reply, so it is not played
    split_fallback: Bool[Array, " episode"]  # its level may belong to the other split
    last_messages: Text  # what the environment said after the last reply
    failed: Bool[Array, " episode"] | None = None  # its host environment raised, hung or crashed
    # An environment's figures by name, and on the host `success` too; NaN where it gives none.
    measures: dict[str, Float[Array, " episode"]] | None = None
    # A dict an episode, with further figures by any names. It stays on the host.
    info: np.ndarray | None = None
    extras: PyTree = None  # a method's own arrays, with a row an episode

    @property
    def played(self) -> Bool[Array, "episode turn"]:
        """The turns that have a reply."""
        return self.dialogue.replies.length > 0

    @property
    def counted(self) -> Bool[Array, " episode"]:
        """Those whose outcome is the policy's doing. Only they are trained on and measured."""
        return ~self.too_long if self.failed is None else ~(self.too_long | self.failed)

    @property
    def returns(self) -> Float[Array, " episode"]:
        """Rewards and format penalties."""
        return (self.turns.rewards + self.turns.penalties).sum(-1)


class Transcripts(NamedTuple):
    """Texts are `[episode, turn]`, and empty after the episode's end."""

    messages: Text
    replies: Text
    actions: Text
    success: Bool[Array, " episode"]
    last_messages: Text  # [episode]
    extras: PyTree = None  # a method's own texts
    scores: Float[Array, " episode"] | None = None  # of a game that keeps one
