"""The process that makes an environment once, and forks a copy of it for each episode.

Data and indexes are thus shared, and an episode that hangs or crashes can be ended alone.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from ragen_jax import user_code
from ragen_jax.envs.host.protocol import Player
from ragen_jax.errors import InputError


class Failure(NamedTuple):
    cause: str
    details: str = ""


def describe(error: BaseException) -> Failure:
    """An environment's exception, as a cause of one line and its traceback."""
    if isinstance(error, InputError):
        return Failure(str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f" ({frame.filename}, line {frame.lineno})" * ("ragen_jax" not in frame.filename)
    return Failure(f"{type(error).__name__}: {error}{place}", traceback.format_exc())


def serve(descriptor: int) -> None:
    """Until the trainer hangs up, however it ends."""
    control, episodes = Connection(descriptor), set[int]()
    # A scheduler signals every process, and the trainer needs these to finish its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.set_int_max_str_digits(0)  # the tests of programming problems hold huge numbers
    with tempfile.TemporaryDirectory(prefix="ragen-jax-") as tempfile.tempdir:
        player = None
        try:
            player = _make_player(control)
            while player:
                if (ended := control.recv()) is None:
                    episodes.add(started := _fork(player, control))
                    control.send(started)
                else:
                    episodes.remove(ended)
                    control.send(_end(ended))
        except (EOFError, ConnectionError):
            pass
        finally:
            for episode in episodes:
                _end(episode)
            if player:
                player.close()


def _make_player(control: Connection) -> Player | None:
    folders, recipe = control.recv()
    # A random.py that happens to lie in the current folder must not stand in for the library.
    sys.path[:] = sorted(folders, key=lambda folder: os.path.abspath(folder) == os.getcwd())
    try:
        given, arguments = pickle.loads(recipe)
        user_code.GIVEN.update(given)
        player = Player(*arguments)
    except (Exception, SystemExit) as error:
        control.send(describe(error))
        return None
    sys.stdout.flush()  # or every episode would print it again
    control.send(player.traits)
    gc.freeze()  # or the collector would touch, and so copy, every shared page
    return player


def _fork(player: Player, control: Connection) -> int:
    with socket.socket(fileno=os.dup(control.fileno())) as channel:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
    if not descriptors:
        raise EOFError
    with Connection(descriptors[0]) as connection:
        if not (process := os.fork()):
            control.close()
            _answer(player, connection)
        os.setpgid(process, process)  # so that what it starts ends with it
    return process


def _answer(player: Player, connection: Connection) -> NoReturn:
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        while True:
            method, arguments = connection.recv()
            result: Any
            try:
                result = getattr(player, method)(*arguments)
            except (Exception, SystemExit) as error:
                result = describe(error)
            sys.stdout.flush()
            connection.send(result)
    finally:
        os._exit(0)


def _end(process: int) -> int:
    """Its exit status, or minus its signal."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
