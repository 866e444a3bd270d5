"""Play an environment yourself, with the prompt that the model sees."""

import argparse
import functools
import itertools

from ragen_jax.cli import settings
from ragen_jax.compilation import keep_compiled_programs


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares this command's flags."""
    settings.add_flags(parser)
    settings.add_levels_flag(parser)


def run(flags: argparse.Namespace) -> int:
    """Runs the command, and gives its exit status."""
    from ragen_jax.build import build_envs
    from ragen_jax.config.validation import validate_each
    from ragen_jax.evaluation.replay import replay
    from ragen_jax.evaluation.transcript import outcome, speech

    chosen = settings.read(flags)
    keep_compiled_programs()
    with chosen.naming_origins():
        validate_each(chosen.config)
        envs = build_envs(chosen.config, "eval")
    spec = envs.specs[0]
    if envs.config.is_chat:
        print("Type each reply on one line. `quit` or Ctrl-D leaves.\n")
    else:
        print("Type your actions, or a whole reply with its tags. `quit` or Ctrl-D leaves.")
        print("For several lines, start with a line of <answer> and end with </answer>.\n")
    print(speech("system", envs.instructions[0]))
    for number in range(len(spec.levels)) if spec.levels else itertools.count():
        seed = (chosen.config.seed.val + number) % 2**32
        print(f"\n{spec.tag}, {f'level {number + 1}' if spec.levels else f'seed {seed}'}")
        answer = functools.partial(_ask, envs.config.enable_think, envs.config.is_chat)
        try:
            (episode,) = replay(envs, spec, [seed], [None if spec.on_host else number], answer)
        except EOFError:
            print()
            break
        print(speech("env", episode.last_message))
        total = sum(turn["reward"] + turn["penalty"] for turn in episode.turns)
        print(outcome(episode.ending["success"], total))
    return 0


def _read_reply() -> str:
    """One line, or as many as it takes to close an <answer>."""
    from ragen_jax.text.parse import ANSWER, STOP

    reply = input("  you    > ")
    while reply.strip() == ANSWER or (reply.startswith(f"{ANSWER}\n") and STOP not in reply):
        reply += "\n" + input("         > ")
    return reply


def _ask(enable_think: bool, is_chat: bool, _: int, messages: list[str]) -> list[str | None]:
    """The person's reply, with the tags that they left out. Leaving raises `EOFError`."""
    from ragen_jax.evaluation.transcript import speech
    from ragen_jax.text.parse import ANSWER, END_THINK, STOP

    print(speech("env", messages[0]))
    if (reply := _read_reply()).strip().lower() in ("quit", "exit"):
        raise EOFError
    if is_chat:
        return [reply]
    if ANSWER not in reply and STOP not in reply:
        reply = f"{ANSWER}{reply}{STOP}"
    return [END_THINK * (enable_think and reply.startswith(ANSWER)) + reply]
