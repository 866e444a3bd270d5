"""One world of the simulator, in a JVM that holds other worlds too.

The package's own wrapper starts a JVM for each world, and lists every valid action at each step.
This calls the same class of the same jar, `PythonInterface`, and does neither.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from py4j.java_gateway import GatewayParameters, JavaGateway, JavaObject, find_jar_path
from py4j.protocol import Py4JError, Py4JJavaError
from scienceworld.constants import JAR_PATH

from ragen_jax.envs.host.scienceworld.pool import Address, Pool
from ragen_jax.envs.host.scienceworld.variations import Variation

JARS = find_jar_path(), JAR_PATH  # the second has an older py4j, which knows no tokens
_TRIES = 3  # JVMs that one call may lose

Result = TypeVar("Result")


class Response(NamedTuple):
    text: str
    score: int  # up to 100, and negative once the task is lost
    completed: bool


class Simulator:
    """A world, of which it keeps enough to make it again if its JVM is lost."""

    def __init__(self, pool: Pool, simplifications: str, seconds: float) -> None:
        """A JVM that takes more `seconds` over an answer is taken to hang."""
        self._pool, self._simplifications, self._seconds = pool, simplifications, seconds
        self._seat = pool.take_seat()
        self._link: _Link | None = None
        self._variation: Variation | None = None
        self._played: list[tuple[str, Response]] = []

    def load(self, variation: Variation) -> str:
        """Begins anew, and gives the task's description."""
        self._variation, self._played = None, []
        self._call(lambda link: link.load(variation, self._simplifications))
        self._variation = variation
        return self._call(lambda link: link.world.getTaskDescription())

    def step(self, action: str) -> Response:
        response = self._call(lambda link: link.step(action))
        self._played.append((action, response))
        return response

    def templates_and_objects(self) -> tuple[list[str], list[str]]:
        """The forms of the actions, such as `open OBJ`, and the things in sight."""
        return self._call(_Link.templates_and_objects)

    def gold_path(self, variation: Variation) -> list[str]:
        """The actions of ScienceWorld's own agent, from the start."""
        return self._call(lambda link: link.gold_path(variation, self._simplifications))

    def variations(self, task: str, split: str) -> list[int]:
        """Their numbers. Some world must have been loaded, and cannot be played afterwards."""
        return self._call(lambda link: link.variations(task, split))

    def close(self) -> None:
        self._disconnect()
        self._seat.file.close()

    def _call(self, function: Callable[["_Link"], Result]) -> Result:
        for _ in range(_TRIES):
            with self._pool.turn(self._seat) as address, _without_logs():
                try:
                    link = self._link_to(address)
                    link.restore_globals()
                    return function(link)
                except Py4JJavaError as error:
                    thrown = error.java_exception.toString()
                    raise RuntimeError(f"the simulator raised {thrown}") from None
                except (Py4JError, OSError):
                    self._disconnect()
                    self._pool.replace(address)
        raise RuntimeError(f"{_TRIES} JVMs in a row ended, or took over {self._seconds:g} s")

    def _link_to(self, address: Address) -> "_Link":
        if self._link and self._link.address == address:
            return self._link
        self._disconnect()
        self._link = link = _Link(address, self._seat.number, self._seconds)
        if self._variation:
            link.restore_globals()
            link.load(self._variation, self._simplifications)
            if any(link.step(action) != response for action, response in self._played):
                raise RuntimeError("its JVM was lost, and the episode differs in another")
        return link

    def _disconnect(self) -> None:
        if self._link:
            self._link.gateway.close()
        self._link = None


class _Link:
    """A connection to a JVM, and a world in it. Use it only during a turn at that JVM."""

    def __init__(self, address: Address, seat: int, seconds: float) -> None:
        self.address, self._seat = address, seat
        self.gateway = JavaGateway(
            gateway_parameters=GatewayParameters(
                address="127.0.0.1",
                port=address.port,
                auth_token=address.token,
                read_timeout=seconds,
                enable_memory_management=False,  # it would call on JVMs that are gone
            )
        )
        jvm = self.gateway.jvm
        self._new_world = jvm.scienceworld.runtime.pythonapi.PythonInterface
        self._bindings = self.gateway.java_gateway_server.getGateway()  # py4j's names for objects
        self._bindings = self._kept("bindings", self._bindings)

        # All that a world keeps outside itself: a generator, a counter and the simplifications.
        self._random = self._kept("random", _singleton(jvm.scala.util, "Random"))
        kind = self._kept("kind", jvm.java.lang.Class.forName("scala.util.Random"))
        self._generator_field = self._kept("field", kind.getDeclaredField("self"))
        self._generator_field.setAccessible(True)
        self._generator = self._kept("generator", jvm.java.util.Random(0))
        self._counter = self._kept("counter", _singleton(jvm.util, "UniqueIdentifier"))
        self._count = 0
        in_force = jvm.main.scala.scienceworld.runtime.SimplifierProcessor.simplifications()
        self._in_force = self._kept("in force", in_force)
        self._simplifications = self._kept("own", jvm.scala.collection.mutable.ArrayBuffer())

        self._spare_generator()
        self.world = self._kept("world", self._new_world())

    def restore_globals(self) -> None:
        """Until the turn ends, the JVM is as if this were its only world."""
        self._generator_field.set(self._random, self._generator)
        getattr(self._counter, "count_$eq")(self._count)
        _copy(self._simplifications, self._in_force)

    def load(self, variation: Variation, simplifications: str) -> None:
        if complaint := self.world.load(*variation, simplifications, False):
            raise RuntimeError(f"{variation} does not load: {complaint}")
        self._count = self._counter.count()
        _copy(self._in_force, self._simplifications)

    def step(self, action: str) -> Response:
        text = self.world.step(action)
        self._count = self._counter.count()
        return Response(text, round(100 * self.world.getScore()), self.world.getCompleted())

    def gold_path(self, variation: Variation, simplifications: str) -> list[str]:
        """It is found by playing, so in another world."""
        self._spare_generator()
        world = self._new_world()
        world.load(*variation, simplifications, True)
        path = self._strings(world.getGoldActionSequence())
        self.gateway.detach(world)
        return path

    def templates_and_objects(self) -> tuple[list[str], list[str]]:
        self._spare_generator()
        templates = self._strings(self.world.getPossibleActions())
        return templates, self._strings(self.world.getPossibleObjects())

    def variations(self, task: str, split: str) -> list[int]:
        getattr(self.world, "taskStr_$eq")(task)  # much quicker than loading each task
        numbers = self._kept("list", getattr(self.world, f"getVariations{split.title()}")())
        return json.loads(numbers.toString())

    def _spare_generator(self) -> None:
        """Making a world and naming its objects both draw numbers, which must be no episode's."""
        spare = self._kept("spare", self.gateway.jvm.java.util.Random(0))
        self._generator_field.set(self._random, spare)

    def _strings(self, items: Any) -> list[str]:
        """Of a Java list."""
        return self.gateway.jvm.java.lang.String.join("\n", self._kept("list", items)).splitlines()

    def _kept(self, name: str, value: Any) -> Any:
        """The object, under a name that the seat's next episode takes over, and so frees."""
        name = f"seat {self._seat} {name}"
        self._bindings.deleteObject(name)  # or it would be returned, and so bound under a new name
        self._bindings.putObject(name, value)
        self.gateway.detach(value)
        return JavaObject(name, value._gateway_client)


def _singleton(package: Any, name: str) -> Any:
    """A Scala `object`."""
    return getattr(getattr(package, f"{name}$"), "MODULE$")


def _copy(source: Any, target: Any) -> None:
    """Of Scala's buffers."""
    target.clear()
    target.appendAll(source)


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """py4j logs a traceback to the root logger for a lost connection, which is mended here."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)
