"""Measures, offline and within eight minutes, what only a real GPU can tell.

    python benchmarks/accelerator.py --output=DIR [--small] [--trace]

All parts compile at once, and then each has the machine to itself while it is timed. Each is a
process with a time limit, and gets DIR/<part>.json as it ends, however it ends. DIR/summary.json
compares them, and is also the last line printed. The exit status is 1 if any part failed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).with_name("accelerator_parts.py")
TOTAL_SECONDS, PREPARING_SECONDS = 465, 220
LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class Part:
    arguments: tuple[str, ...]
    seconds: float  # for its turn
    xla_flags: str = ""
    environment: dict[str, str] = field(default_factory=dict)


# In the order of their turns, so that what matters most is measured first.
PARTS = {
    "step": Part(("step",), 60),
    # PyTorch gets the whole card.
    "torch_step": Part(("torch_step",), 90, environment={"JAX_PLATFORMS": "cpu"}),
    "while_graphs": Part(("step",), 45, "--xla_gpu_enable_command_buffer=+WHILE"),
    "xla_attention": Part(("step", "--attention=xla"), 45),
    "sokoban": Part(("sokoban",), 150),
    "triton_products": Part(("step",), 45, "--xla_gpu_enable_triton_gemm=true"),
    "gpu_tests": Part(("gpu_tests",), 60),
}
CHOICES = ("while_graphs", "xla_attention", "triton_products")


class Process:
    """A running part. Signals go to its group, so that they also reach what it has started."""

    def __init__(
        self, command: list, environment: dict[str, str], scratch: Path, result: Path, limit: float
    ) -> None:
        self.scratch, self.result, self.limit, self.ended = scratch, result, limit, False
        scratch.mkdir()
        with (scratch / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--scratch={scratch}"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                process_group=0,
            )

    @property
    def ready(self) -> bool:
        return (self.scratch / "ready").exists()

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def take_turn(self, seconds: float) -> None:
        self.signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(seconds, 0))
        self.end()

    def end(self) -> None:
        if self.ended:
            return
        self.ended, code = True, self.process.poll()
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        result: dict[str, Any] = {"status": {0: "ok", None: "out of time"}.get(code, "failed")}
        if (figures := self.scratch / "figures.jsonl").exists():
            for line in figures.read_text().split("\n")[:-1]:
                result |= json.loads(line)
        if code != 0:
            log = (self.scratch / "log").read_text(errors="replace")
            result |= {"exit_code": code, "log": log[-LOG_CHARACTERS:]}
        self.result.write_text(json.dumps(result, indent=1) + "\n")
        print(f"{self.result.stem}: {result['status']}", flush=True)


def wait_until_ready(processes: list[Process], deadline: float) -> None:
    while time.monotonic() < deadline:
        for process in processes:
            if process.process.poll() is not None:
                process.end()
        if all(process.ready or process.ended for process in processes):
            return
        time.sleep(0.1)


def take_turns(processes: list[Process], preparing: float, total: float) -> None:
    """Parts still preparing after `preparing` seconds are paused, and go on after the others.

    The first part is always waited for, and the rest prepare meanwhile.
    """
    began = time.monotonic()
    try:
        wait_until_ready(processes, began + preparing)
        wait_until_ready(processes[:1], began + total)
        late = [x for x in processes if not (x.ready or x.ended)]
        for process in late:
            process.signal(signal.SIGSTOP)
        for process in [x for x in processes if x not in late] + late:
            if not process.ended:
                process.signal(signal.SIGCONT)
                wait_until_ready([process], min(time.monotonic() + preparing, began + total))
            if not process.ended:
                process.take_turn(min(process.limit, began + total - time.monotonic()))
    finally:
        for process in processes:
            process.end()


def environment_of(part: Part, scratch: Path, small: bool) -> dict[str, str]:
    # A rehearsal's time is nearly all compiling, and its figures mean nothing.
    unoptimized = "--xla_backend_optimization_level=0" if small else ""
    xla_flags = os.environ.get("XLA_FLAGS"), unoptimized, part.xla_flags
    common = {
        "JAX_PLATFORMS": "cpu" if small else "cuda,cpu",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        # A part that waits must hold no more of the card than it uses.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.85",
        "JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled"),
        "XLA_FLAGS": " ".join(filter(None, xla_flags)),
    }
    return os.environ | common | part.environment


def summarize(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A ratio is the other's time over our default's, so a choice below 1 is the better one."""
    ours = results.get("step", {})

    def ratios(name: str, *keys: str) -> dict[str, float]:
        other = results.get(name, {})
        return {
            f"{x}_ratio": round(other[x] / ours[x], 3) for x in keys if x in other and x in ours
        }

    shown = "device", "step", "rollout", "token_ms", "token_limit_ms", "share_of_peak", "peak_gb"
    return {
        "status": {name: result["status"] for name, result in results.items()},
        "ours": {name: ours[name] for name in shown if name in ours},
        "torch": ratios("torch_step", "step", "rollout"),
        "choices": {name: ratios(name, "step", "rollout", "token_ms") for name in CHOICES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help="a rehearsal on CPU, at a tiny size")
    parser.add_argument(
        "--trace", action="store_true", help="keep a profile of a step in DIR/trace"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    flags = parser.parse_args()
    flags.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the parts are ended and saved
    files = {name: flags.output / f"{name}.json" for name in PARTS if name in flags.parts}
    patience = 3 if flags.small else 1  # a rehearsal may have few cores for its many compiles
    began = time.monotonic()

    with tempfile.TemporaryDirectory() as folder:
        processes, scratch = [], Path(folder)
        for name, file in files.items():
            part = PARTS[name]
            command = [sys.executable, SCRIPT, *part.arguments, *["--small"] * flags.small]
            if flags.trace and name == "step":
                command.append(f"--trace={flags.output / 'trace'}")
            environment = environment_of(part, scratch, flags.small)
            limit = patience * part.seconds
            processes.append(Process(command, environment, scratch / name, file, limit))
        take_turns(processes, patience * PREPARING_SECONDS, patience * TOTAL_SECONDS)

    summary = summarize({name: json.loads(file.read_text()) for name, file in files.items()})
    summary |= {"small": flags.small, "seconds": round(time.monotonic() - began)}
    (flags.output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary))
    sys.exit(any(status != "ok" for status in summary["status"].values()))


if __name__ == "__main__":
    main()
