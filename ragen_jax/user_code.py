"""Finds a class or a function that a setting names as FILE.py:NAME or MODULE:NAME."""

import functools
import importlib
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ragen_jax.errors import InputError, raised_in, unknown

FILES: dict[str, Path] = {}  # of the modules that were run here
GIVEN: dict[str, Any] = {}  # what a program passed in place of a name, by the name that it got


class FromFile(str):
    """Unpickles as what it names, by running that file."""

    def __reduce__(self) -> tuple:
        return load, (str(self), "object", callable)


def sendable(thing: Any) -> object:
    """What unpickles as this class or function in another process."""
    module = getattr(thing, "__module__", "")
    name = getattr(thing, "__name__", "")
    is_named = module in FILES and getattr(sys.modules[module], name, None) is thing
    return FromFile(f"{FILES[module]}:{name}") if is_named else thing


def reference_to(thing: Any) -> str:
    """A name that `load` takes in this process, and in others if they can import it.

    What a module does not hold by that name, such as a partial or a lambda, gets a number too.
    """
    named = getattr(thing, "func", thing)
    module = getattr(named, "__module__", "")
    name = getattr(named, "__name__", type(named).__name__)
    plain, count = f"{FILES.get(module, module)}:{name}", 1
    reference = plain if getattr(sys.modules.get(module), name, None) is thing else f"{plain}#1"
    while GIVEN.setdefault(reference, thing) is not thing:
        reference = f"{plain}#{(count := count + 1)}"
    return reference


def plain_name(name: str) -> str:
    """Of a function, less its file or module and any number that it was given."""
    return name.rpartition(":")[2].partition("#")[0]


def given_among(settings: Iterable[Any]) -> dict[str, object]:
    """The part of `GIVEN` that these settings name, to be sent to another process."""
    names = (name for x in settings if isinstance(x, str) for name in x.split(","))
    return {name: sendable(GIVEN[name]) for name in names if name in GIVEN}


def anchored(reference: str) -> str:
    """With an absolute path, so that a run opens from any folder."""
    source, colon, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{Path(source).expanduser().absolute()}{colon}{name}"


def load(reference: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """Runs the file or imports the module, and gives what it defines under that name."""
    if reference in GIVEN:
        return GIVEN[reference]
    source, _, name = anchored(reference).rpartition(":")
    if not source:
        raise InputError(f"The {kind} {reference!r} must be named as in mine.py:{name or 'name'}.")
    if "#" in name or (source == "__main__" and not hasattr(sys.modules[source], name)):
        raise InputError(
            f"The {kind} {plain_name(name)} was passed by a program, and no file has it. Pass it "
            "again, or name it as FILE.py:NAME."
        )
    path, is_file = Path(source), source.endswith(".py")
    if is_file and not path.is_file():
        raise InputError(f"The {kind} {reference} needs the file {path}, which is missing.")
    try:
        module = _run(path, path.read_bytes()) if is_file else importlib.import_module(source)
    except Exception as error:  # the file is the user's program
        raise raised_in(source, error) from error
    found = {key: x for key, x in vars(module).items() if fits(x)}
    if name not in found:
        raise unknown(f"{kind} in {source}:", name, found)
    return found[name]


@functools.cache  # by content too, so that a notebook sees an edited file
def _run(path: Path, content: bytes) -> ModuleType:
    module = ModuleType(f"{path.stem}_{zlib.crc32(bytes(path) + content):x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # for the modules beside it
        sys.path.append(str(path.parent))
    exec(compile(content, path, "exec"), vars(module))
    FILES[module.__name__] = path
    return module
