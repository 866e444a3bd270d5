"""The pool of JVMs under ScienceWorld: it is shared, mends itself, and leaves nothing behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from py4j.java_gateway import GatewayParameters, JavaGateway
from py4j.protocol import Py4JError

from ragen_jax.envs.host.batch import HostBatch
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.episodes import Start
from ragen_jax.envs.host.scienceworld.env import ScienceWorld
from ragen_jax.envs.host.scienceworld.pool import Pool
from ragen_jax.envs.host.scienceworld.simulator import JARS, Simulator
from ragen_jax.envs.host.scienceworld.variations import Variation
from ragen_jax.errors import InputError
from tests.cli.small_run import ROOT
from tests.host.helpers import PLAIN, act, assert_none_left

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("java"), reason="Java is missing"),
]

# Bees fly at random, only the first world's pots water themselves, and mixed paint is a new object.
PLAYS = {
    Variation("grow-fruit", 0): ["teleport to greenhouse", "open bee hive"]
    + ["wait1", "look around"] * 5,
    Variation("chemistry-mix-paint-secondary-color", 0): [
        "teleport to art studio",
        "pour cup containing red paint in jug",
        "pour cup containing blue paint in jug",
        "mix jug",
        "look at paint",
        "0",
        "look around",
    ],
}


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(Pool(JARS, 1)) as made:
        yield made


@pytest.fixture
def simulator(pool):
    with contextlib.closing(Simulator(pool, "easy", 600)) as made:
        made.load(Variation("boil", 0))
        made.step("teleport to kitchen")
        yield made


def address_of(pool):
    seat = pool.take_seat()
    with seat.file, pool.turn(seat) as address:
        return address


def jvms_under(process):
    return {x for x in psutil.Process(process).children(recursive=True) if x.name() == "java"}


def played(world, actions):
    """With the next object's id, since two objects with one id would be equal."""
    return [(world.step(action), world._link._count) for action in actions]


def test_worlds_that_share_a_jvm_and_lose_it_are_as_each_alone(pool):
    simpler = zip(PLAYS, ("easy", "teleportAction"), strict=True)
    worlds = {variation: Simulator(pool, own, 600) for variation, own in simpler}
    alone, shared = {}, {variation: [] for variation in PLAYS}
    for variation, world in worlds.items():
        world.load(variation)
        alone[variation] = played(world, PLAYS[variation])
    for variation, world in worlds.items():
        world.load(variation)
    for turn in range(max(map(len, PLAYS.values()))):
        if turn == 1:  # questions draw numbers too
            world = next(iter(worlds.values()))
            assert world.templates_and_objects() and world.gold_path(Variation("find-plant", 0))
        if turn == 6:
            os.kill(lost := address_of(pool).process, signal.SIGKILL)
        for variation, world in worlds.items():
            shared[variation] += played(world, PLAYS[variation][turn : turn + 1])
    assert shared == alone and address_of(pool).process != lost
    for world in worlds.values():
        world.close()


def test_a_jvm_that_hangs_is_replaced(pool, simulator):
    hung = psutil.Process(address_of(pool).process)
    hung.suspend()
    for connection in simulator._link.gateway._gateway_client.deque:
        connection.socket.settimeout(0.5)  # this JVM's alone, so that a slow next one has time
    assert "called the kitchen" in simulator.step("look around").text
    assert_none_left(lambda x: x == hung)


def test_so_is_one_whose_user_was_killed_during_a_call(pool, simulator):
    before = address_of(pool)
    if not (child := os.fork()):
        with pool.turn(pool.take_seat()):
            os._exit(0)
    os.waitpid(child, 0)
    assert "called the kitchen" in simulator.step("look around").text
    assert address_of(pool).process != before.process


def test_a_jvm_listens_on_loopback_and_wants_its_token(pool):
    address = address_of(pool)
    sockets = psutil.Process(address.process).net_connections()
    assert [x.laddr for x in sockets if x.status == "LISTEN"] == [("127.0.0.1", address.port)]
    stranger = JavaGateway(gateway_parameters=GatewayParameters(port=address.port))
    with pytest.raises(Py4JError):
        stranger.jvm.java.lang.System.nanoTime()


def test_a_seats_next_episode_frees_what_the_last_one_held(pool):
    counts = []
    for _ in range(2):
        with contextlib.closing(Simulator(pool, "", 600)) as world:
            world.load(variation := Variation("find-plant", 0))
            assert world.gold_path(variation) and world.templates_and_objects()
            bound = world._link._bindings.getBindings()
            counts.append(bound.size())
            world._link.gateway.detach(bound)
    assert counts[0] == counts[1]


def test_batches_reuse_the_jvms_and_outlive_them():
    env = HostEnvironment(ScienceWorld, "train", {"jvms": 2, "simplifications": "easy"})
    starts, seen = [Start(env, row // 3, row) for row in range(6)], []
    for kills in (False, True):
        with HostBatch(starts, PLAIN, "train", 3) as batch:
            act(batch, *["teleport to foundry"] * 6)
            seen.append(jvms_under(env.server.process))
            for jvm in seen[-1] if kills else ():
                jvm.kill()
            act(batch, *["look around"] * 6)
            assert all("called the foundry" in message for message in batch.messages)
    last = jvms_under(env.server.process)
    assert seen[0] == seen[1] and len(seen[0]) == len(last) == 2 and not last & seen[0]
    env.server.close()
    assert_none_left(last.__contains__)


TRAINER = """
import sys
from ragen_jax.envs.host.processes import EpisodeProcess, Server
from ragen_jax.envs.host.scienceworld.env import ScienceWorld

server = Server(ScienceWorld, {"jvms": 1}, {})
episode = EpisodeProcess(server, 600)
episode.call("reset", 0, 0, "any")
print("playing", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("victims", ["the trainer", "all but the JVM"])
def test_nothing_is_left_after_a_kill(victims, tmp_path):
    command, pipe = [sys.executable, "-c", TRAINER], subprocess.PIPE
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, env=variables) as trainer:
        assert trainer.stdout.readline() == b"playing\n"
        family, jvms = psutil.Process(trainer.pid).children(recursive=True), jvms_under(trainer.pid)
        assert len(family) == 4 and len(jvms) == 1  # with the server, the episode and the keeper
        doomed = set(family) - jvms if victims == "all but the JVM" else ()
        for process in doomed:
            process.suspend()  # or the later ones would tidy up
        for process in (trainer, *doomed):
            process.kill()
    assert_none_left(family.__contains__)


def test_a_pool_without_its_keeper_says_so():
    with contextlib.closing(Pool(JARS, 1)) as pool:
        jvm = psutil.Process(address_of(pool).process)
        jvm.parent().kill()
        assert_none_left(lambda x: x == jvm)
        with pytest.raises(InputError, match="keeps its JVMs running has ended"):
            address_of(pool)
