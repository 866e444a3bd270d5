"""Start-up: sample what the environments say, check its tokenization, and budget the context."""

import statistics
import warnings
from typing import NamedTuple

import jax

from ragen_jax.envs.vector import Script, VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.context import Context, TurnSize
from ragen_jax.rollout.scripted import play_script, read_texts
from ragen_jax.text.codec import Codec, build_chat_codec, build_codec, check_codec
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.tokenizer import Tokenizer

_WIDEST_CHUNK = 64
_WINDOW_CHUNKS, _WIDEST_WINDOW_CHUNK = 8, 256  # wide chunks let a few rows fill a pass
_NARROWEST_CHAT_CHUNK = 16  # a long task is prefilled in these too, however short the results are
_CHECKED_MESSAGES = 64
_OTHER_EPISODES = 32
_SPARE_TOKENS = 2  # a message just over the longest one seen should not take a further chunk


class Survey(NamedTuple):
    """Scripted episodes, one entry each."""

    specs: list[int]
    messages: list[list[str]]
    replies: list[list[str]]
    actions: list[list[str]]


def survey(envs: VectorEnv, episodes: int) -> Survey:
    """Demonstrations on `episodes` levels, and some random and some invalid play.

    It has a key of its own and one tag's levels go by number, so the shapes of a run depend
    neither on its seeds nor on how many levels it plays at a time.
    """
    others, first = min(episodes, _OTHER_EPISODES), 0
    counts = {Script.RANDOM: others, Script.SILENT: others, Script.DEMONSTRATION: episodes}
    if envs.on_host:  # in a chat, silence is not invalid, and brings out nothing
        envs = envs.briefly()
        counts = {Script.SILENT: others * (not envs.preambles), Script.DEMONSTRATION: envs.groups}
    found = Survey([], [], [], [])
    for script, count in counts.items():
        for done in range(0, count, envs.groups):
            shown = play_script(envs, script, jax.random.key(0), first + done)
            wanted = count - done if len(envs.specs) == 1 else envs.groups
            found.specs.extend(envs.group_specs[:wanted].tolist())
            for texts, more in zip(found[1:], shown[:3], strict=True):
                texts.extend(read_texts(more)[:: envs.group_size][:wanted])
        first += count
    return found


def checked_codec(tokenizer: Tokenizer, envs: VectorEnv, found: Survey) -> Codec:
    """The tokenizer's tables, once they have given the real tokenizer's ids on the survey."""
    think, alphabet = envs.config.enable_think, envs.alphabet
    if envs.preambles:
        return build_chat_codec(ChatEncoder(tokenizer, think), envs.preambles)
    codec = build_codec(
        tokenizer,
        instructions=envs.instructions,
        alphabet=alphabet,
        enable_think=think,
        chat_format=envs.config.is_chat,
    )
    for spec, instruction in enumerate(envs.instructions):
        episodes = (m for t, m in zip(found.specs, found.messages, strict=True) if t == spec)
        distinct = list(dict.fromkeys(message for episode in episodes for message in episode))
        if alphabet is None:  # the whole chat would read a control token in a message as one
            distinct = [x for x in distinct if tokenizer.encode(x) == tokenizer.encode_plain(x)]
        spread = distinct[:: len(distinct) // _CHECKED_MESSAGES + 1]
        check_codec(codec, tokenizer, spec, instruction, spread, think)
    return codec


def plan_budget(
    tokenizer: Tokenizer,
    codec: Codec,
    envs: VectorEnv,
    found: Survey,
    max_context: int,
    reply: int,
    context: Context,
    prefix_tokens: int = 0,
) -> TokenBudget:
    """Sizes the shared prefix and the prefill chunk for the messages found.

    A longer message later on is only slower: what limits an episode is `max_context`.
    `prefix_tokens` is the most that a method adds to the system prefix or, where messages come
    packed, to the first of them.
    """
    before, after = int(codec.before_reply.length), int(codec.after_reply.length)

    def size_of(message: str) -> int:
        if codec.chat:
            return len(codec.chat.turn(message, envs.message_capacity)) + before
        return len(tokenizer.encode_plain(message)) + before

    sizes = [list(map(size_of, one)) for one in found.messages]
    if codec.chat:
        sizes, prefix_tokens = [[first + prefix_tokens, *rest] for first, *rest in sizes], 0
    system_prefixes = (codec.system_prefixes.length + prefix_tokens).tolist()
    episodes = list(zip(found.specs, sizes, strict=True))
    if envs.on_host:
        episodes = _usual(episodes, [max_context - reply - length for length in system_prefixes])
        sizes = [turns for _, turns in episodes]
    first = max(system_prefixes[spec] + turns[0] for spec, turns in episodes)
    # A chat's first message has the task, and says little of the rest.
    answers = [size for turns in sizes for size in turns[bool(codec.chat) :]]
    later = after + max(answers, default=_WIDEST_CHUNK)
    tags = ", ".join(spec.tag for spec in envs.specs)
    # Under a window the prefix is rewound to the system's, so the first prompt needs its own room.
    shared = max(system_prefixes) if context.windowed else first - 1
    if context.windowed:
        first = shared + max(turns[0] for turns in sizes)
    if first + reply > max_context:
        raise InputError(
            f"rollout.max_context={max_context} is too small for the first turn of {tags}: the "
            f"prompt takes {first} tokens and rollout.max_reply is {reply}. Raise it to at least "
            f"{first + reply}, or lower rollout.max_reply."
        )
    turns = context.turns
    if (prompts := first + (turns - 1) * later) > max_context and answers:
        warnings.warn(
            f"The prompts of {turns} turns of {tags} can take {prompts} tokens, so with "
            f"rollout.max_context={max_context} long episodes will end as truncated.",
            stacklevel=2,
        )
    most = context.most_tokens(codec, TurnSize(envs.message_capacity, reply, envs.actions_capacity))
    chunk = -(-(later + _SPARE_TOKENS) // max(2, -(-later // _WIDEST_CHUNK)))
    chunk = max(chunk, _NARROWEST_CHAT_CHUNK * bool(codec.chat))
    if context.windowed:
        chunk = max(chunk, min((prompts - shared) // _WINDOW_CHUNKS, _WIDEST_WINDOW_CHUNK))
    suffix = min(max_context - shared, most)
    return TokenBudget(
        shared, suffix, reply, chunk, context, prompts + turns * (reply + _SPARE_TOKENS)
    )


def _usual(episodes: list[tuple[int, list[int]]], rooms: list[int]) -> list[tuple[int, list[int]]]:
    """A data set's few long tasks must neither refuse a run nor set the shapes for the rest."""
    kept = []
    for spec, room in enumerate(rooms):
        if firsts := [turns[0] for own, turns in episodes if own == spec]:
            most = max(min(firsts), min(room, 2 * statistics.median(firsts)))
            kept += [(own, turns) for own, turns in episodes if own == spec and turns[0] <= most]
    return kept
