"""From transcripts to sequences of ids, laid out as a rollout of this run would have them."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ragen_jax.errors import InputError
from ragen_jax.evaluation.eval_sets import build_eval_sets
from ragen_jax.files import user_path
from ragen_jax.rollout.context import Context, Exchange
from ragen_jax.rollout.written import Piece, PlainChats, TaggedChats
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import Message
from ragen_jax.text.parse import ANSWER, STOP
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.supervised.transcripts import (
    REASONS,
    Filter,
    Transcript,
    is_taught,
    read_transcripts,
)

MOST_HELD_OUT = 512
_FEW_STARTS = 1 / 3  # a game with this share of its validation starts in training has no split


class Example(NamedTuple):
    """One training sequence: a whole transcript or, under a window, one turn of it."""

    ids: np.ndarray
    taught: np.ndarray  # which of them the loss is taken on
    longest_reply: int = 0


@dataclasses.dataclass(frozen=True)
class Examples:
    """All that a file gives."""

    training: list[Example]
    held_out: list[Example]
    counts: dict[str, int]  # of transcripts: `trained_on`, `held_out` and each of `REASONS`

    def describe(self, max_reply: int) -> Iterator[str]:
        """For the console."""
        counts = self.counts
        yield f"Transcripts: {counts['trained_on']:,} to train on, {counts['held_out']:,} held out."
        yield from (
            f"  {counts[x]:,} are left out: they {REASONS[x]}." for x in REASONS if counts[x]
        )
        if over := sum(x.longest_reply > max_reply + 1 for x in self.training):
            yield f"  {over:,} have a reply over rollout.max_reply, at which play will cut it."


def load_examples(experiment: Experiment) -> Examples:
    """Of `warm_start.data`. A transcript is used whole or not at all."""
    config, envs = experiment.config, experiment.rollout.envs
    settings, unused = config.warm_start, collections.Counter[str]()
    wanted = Filter(settings.filter, settings.min_reward, *_validation_levels(experiment))
    path, encode, used = user_path(settings.data), _Encoder(experiment), []
    for transcript in read_transcripts(path, wanted, envs.config.action_separator, unused):
        try:
            examples = encode(transcript)
        except InputError as error:
            raise InputError(f"{transcript.place}: {error}") from error
        if max(len(x.ids) for x in examples) > config.rollout.max_context:
            unused["too_long"] += 1
        else:
            used.append((transcript.start, examples))
    if not used:
        why = "".join(f" {unused[x]:,} {REASONS[x]}." for x in REASONS if unused[x])
        advice = " Make transcripts with `eval --split=train`." * bool(unused["validation_level"])
        raise InputError(f"warm_start.data, {path}, has no transcript to train on.{why}{advice}")
    training, held_out = _split(used, settings.held_out)
    counts = {"trained_on": len(training), "held_out": len(held_out)}
    first, second = ([x for examples in part for x in examples] for part in (training, held_out))
    return Examples(first, second, counts | {x: unused[x] for x in REASONS})


def _validation_levels(experiment: Experiment) -> tuple[set[str], set[str]]:
    """Their hashes and first messages, less any that training is seen to have; and their tags."""
    config, found, tags = experiment.config, set[str](), set[str]()
    if config.eval.levels and config.eval.levels == config.train.levels:
        return found, tags
    trained = {
        x for own in build_eval_sets(config, "train") for start in own.starts() for x in start
    }
    for evaluator in experiment.evaluators:
        spec = evaluator.spec
        is_split = spec.on_host or spec.levels or spec.device_env.splits_content
        if not is_split and spec.tag in config.train.tags:
            continue
        for names in map(set, zip(*evaluator.starts(), strict=True)):
            if len(names & trained) < _FEW_STARTS * len(names):
                found.update(names)
                tags.add(evaluator.tag)
    return found - trained, tags


def _split(
    used: Sequence[tuple[str, list[Example]]], share: float
) -> tuple[list[list[Example]], list[list[Example]]]:
    """Transcripts of one start stay together; if starts are too few for that, equal ones do."""
    keys = [start.encode(errors="replace") for start, _ in used]
    if len(set(keys)) * share < 1:
        keys = [b"".join(x.ids.tobytes() for x in examples) for _, examples in used]
    sizes = collections.Counter(keys := [hashlib.sha256(key).digest() for key in keys])
    room, held = min(share * len(used), MOST_HELD_OUT), set()
    for key in sorted(sizes)[:-1]:
        if room > 0 and sizes[key] <= max(1, min(2 * room, len(used) / 2)):
            held.add(key)
            room -= sizes[key]
    pairs = [(key in held, examples) for key, (_, examples) in zip(keys, used, strict=True)]
    return [x for is_held, x in pairs if not is_held], [x for is_held, x in pairs if is_held]


class _Encoder:
    def __init__(self, experiment: Experiment) -> None:
        rules, tokenizer = experiment.rollout.envs.config, experiment.tokenizer
        self._context = experiment.rollout.budget.context
        self._tagged = None if rules.is_chat else TaggedChats(tokenizer, rules.enable_think)
        self._plain = PlainChats(ChatEncoder(tokenizer, rules.enable_think))

    def __call__(self, transcript: Transcript) -> list[Example]:
        if not self._context.windowed:
            return [_example(self._pieces(transcript.messages, transcript.tools), only_last=False)]
        chats = _windows(transcript, self._context)
        return [_example(self._pieces(chat, transcript.tools), only_last=True) for chat in chats]

    def _pieces(self, messages: list[Message], tools: list[dict]) -> list[Piece]:
        blank = [{"role": "system", "content": ""}] * (messages[0]["role"] != "system")
        if self._tagged and not tools and self._tagged.fits(blank + messages):
            return list(self._tagged.pieces(blank + messages))
        return list(self._plain.pieces(messages, tools))


def _example(pieces: Sequence[Piece], only_last: bool) -> Example:
    taught = [
        bool(x.reply and is_taught(x.reply)) and (x is pieces[-1] or not only_last) for x in pieces
    ]
    sizes = np.array([len(x.ids) for x in pieces])
    ids = np.array([id_ for piece in pieces for id_ in piece.ids], np.int32)
    return Example(ids, np.repeat(taught, sizes), int(sizes[taught].max()))


def _windows(transcript: Transcript, context: Context) -> Iterator[list[Message]]:
    """Each reply that is taught, after what the model would see before it."""
    messages = transcript.messages
    system = messages[: int(messages[0]["role"] == "system")]
    past, said, asked = list[Exchange](), list[Message](), False
    for message in messages[len(system) :]:
        asked |= message["role"] == "user"
        if message["role"] != "assistant" or not asked or not (past or is_taught(message)):
            said.append(message)
            continue
        if is_taught(message):
            yield [*system, *context.chat(past, said), message]
        ran = (transcript.actions or [])[len(past) :]
        answer = message["content"].partition(ANSWER)[2].partition(STOP)[0].strip()
        past, said = [*past, Exchange(said, message, ran[0] if ran else answer)], []


def shared_prefix(examples: Sequence[Example]) -> np.ndarray:
    """The ids that all of them begin with, less the last one before anything that is taught."""
    room = min(int(x.taught.argmax()) for x in examples) - 1
    first = examples[0].ids[:room]
    agree = np.all([x.ids[:room] == first for x in examples], 0)
    return first[: np.append(agree, False).argmin()]
