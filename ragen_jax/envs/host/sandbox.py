"""Runs a program that a model wrote, under bubblewrap."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from ragen_jax.envs.host.clock import Clock
from ragen_jax.errors import InputError

MEGABYTE = 2**20
MOST_OUTPUT, SCRATCH_SIZE, MOST_OPEN_FILES = 16 * MEGABYTE, 64 * MEGABYTE, 256
SCRATCH = "/scratch"
# A virtual environment is out of sight in the sandbox, and so is its link to Python or its copy.
_INTERPRETER = os.path.realpath(sys._base_executable)  # type: ignore[attr-defined]
PYTHON = [_INTERPRETER, "-I", "-X", "int_max_str_digits=0"]
# Not the whole prefix, where conda keeps an environment's variables and other environments.
PYTHON_FILES = [_INTERPRETER, *(f"{sys.base_prefix}/{x}" for x in {"lib", sys.platlibdir})]
_PATH = "/usr/bin:/bin"
# Not all of /usr: a conda there keeps its environments' variables, as in /usr/local/conda-meta.
_SYSTEM = (
    *(f"{root}/{x}" for root in ("/usr", "") for x in ("bin", "lib", "lib64", "lib32")),
    *("/usr/libexec", "/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/alternatives"),
)
_SPARE_USERS = range(61184, 65520)  # kept for users that exist only while a process does
_ALLOW_NAMESPACES = (
    "bubblewrap must be allowed to make namespaces. On Ubuntu 24.04, where AppArmor forbids that, "
    "allow it for bubblewrap alone: sudo apt-get install apparmor-profiles && sudo ln -s "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && sudo systemctl "
    "reload apparmor. A container must be started with that right"
)


class Ran(NamedTuple):
    status: int | None  # None if it ran out of time
    output: str
    errors: str


class Started(NamedTuple):
    """Its streams are files, which this process has open at the same position."""

    process: subprocess.Popen
    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]


@dataclass(frozen=True)
class Sandbox:
    """No network, a read-only system, and a scratch folder that ends with the program."""

    readable: Sequence[str]  # folders and files, besides the system's
    megabytes: int  # for each process
    processes: int = 16  # threads count too
    counts_mapped_files: bool = True  # towards `megabytes`
    disabled: bool = False  # only the limits on time, memory and output then hold

    def check(self) -> None:
        """Refuses a machine on which it does not work."""
        if self.disabled:
            return
        if not shutil.which("bwrap"):
            cause = "bwrap is not installed (on Debian: apt-get install bubblewrap)"
        elif (ran := self.run(["true"], {}, 30)).status != 0:
            cause = ran.errors.strip() or "bwrap did not start"
            if re.search("permission|not permitted", cause, re.IGNORECASE):
                cause = f"{cause.rstrip('.')}. {_ALLOW_NAMESPACES}"
        else:
            return
        raise InputError(
            f"it runs what a model wrote, and has no sandbox for that: {cause}. As a last "
            "resort, the tag's run_without_sandbox=true runs it with your own files and network "
            "in reach."
        )

    def run(
        self,
        command: Sequence[str],
        files: Mapping[str, str],
        seconds: float,
        variables: Mapping[str, str] | None = None,
    ) -> Ran:
        """`seconds` are the program's own, as `Clock` counts them."""
        with self.start(command, files, seconds, variables) as program:

            def has_ended(within: float) -> bool:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.process.wait(within)
                return program.process.returncode is not None

            ended = Clock(program.process.pid).wait(has_ended, seconds)
            status = program.process.returncode if ended else None
            return Ran(status, text_of(program.stdout), text_of(program.stderr))

    @contextlib.contextmanager
    def start(
        self,
        command: Sequence[str],
        files: Mapping[str, str],
        seconds: float,
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> Iterator[Started]:
        """The program starts in its scratch folder, which holds the `files`."""
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            streams = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)]
            for name, content in files.items():
                (folder / name).write_bytes(content.encode(errors="replace"))
                (folder / name).chmod(0o644)
            home = str(folder) if self.disabled else SCRATCH
            usual = {"PATH": _PATH, "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8"}
            wrapper = [] if self.disabled else self._wrapper(folder)
            process = subprocess.Popen(
                [*wrapper, *self._limits(seconds), *command],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=folder,
                env={**usual, **(variables or {})},
                start_new_session=True,
                pass_fds=descriptors,
            )
            stack.callback(_end, process)
            yield Started(process, *streams)

    def _wrapper(self, folder: Path) -> list[str]:
        bwrap, files = str(shutil.which("bwrap")), list(folder.iterdir())
        before, scratch = _scratch(bwrap, folder)
        words = [*before, bwrap, "--die-with-parent", "--new-session"]
        words += [f"--unshare-{part}" for part in ("pid", "net", "ipc", "uts", "cgroup-try")]
        for path in dict.fromkeys([*_SYSTEM, *_by_both_names(self.readable)]):
            for parent in reversed(Path(path).parents[:-1]):  # or only their owner could enter
                words += ["--dir", str(parent)]
            words += ["--ro-bind-try", path, path]
        words += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", *scratch]
        for file in files:
            words += ["--ro-bind", str(file), f"{SCRATCH}/{file.name}"]
        words += ["--remount-ro", "/", "--chdir", SCRATCH, "--cap-drop", "ALL"]
        if os.geteuid() == 0:  # no limit on processes holds for root
            user = _SPARE_USERS[os.getpid() % len(_SPARE_USERS)]
            words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            words += [
                "setpriv",
                f"--reuid={user}",
                f"--regid={user}",
                "--clear-groups",
                "--inh-caps=-all",
            ]
        else:
            words += ["--unshare-user", "--uid", str(os.getuid()), "--gid", str(os.getgid())]
        return words

    def _limits(self, seconds: float) -> list[str]:
        if self.disabled and not shutil.which("prlimit", path=_PATH):
            return []
        limits = {
            "as" if self.counts_mapped_files else "data": self.megabytes * MEGABYTE,
            "fsize": MOST_OUTPUT,
            "nofile": MOST_OPEN_FILES,
            "cpu": int(4 * seconds) + 1,
            "core": 0,
            **({} if self.disabled else {"nproc": self.processes}),
        }
        return ["prlimit", *(f"--{name}={most}" for name, most in limits.items())]


def _by_both_names(folders: Sequence[str]) -> list[str]:
    """A program may name a folder by a link to it, or by its real path."""
    names = [name for folder in folders for name in (os.path.realpath(folder), folder)]
    # What lies in the system's folders is in sight already, and a link there cannot be mounted on.
    return [x for x in names if not any(Path(x).is_relative_to(system) for system in _SYSTEM)]


def _scratch(bwrap: str, folder: Path) -> tuple[list[str], list[str]]:
    """For a scratch folder of limited size: the command that starts bwrap, and bwrap's flags."""
    if _has_size_flag(bwrap):
        return [], ["--perms", "0777", "--size", str(SCRATCH_SIZE), "--tmpfs", SCRATCH]
    # Without a size it could take half of the memory, so it is mounted in a namespace around bwrap.
    place = tempfile.mkdtemp(dir=folder)
    mount = f'mount -t tmpfs -o size={SCRATCH_SIZE},mode=0777 scratch "$0" && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--mount", "sh", "-c", mount, place], ["--bind", place, SCRATCH]


@functools.cache
def _has_size_flag(bwrap: str) -> bool:
    """It came with bubblewrap 0.7, and Ubuntu 22.04 has 0.6.1."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


def text_of(stream: IO[bytes]) -> str:
    """All that a program wrote to a file."""
    stream.seek(0)
    return stream.read().decode(errors="replace")


def _end(process: subprocess.Popen) -> None:
    """Without the sandbox, what it has started would not end with it."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
