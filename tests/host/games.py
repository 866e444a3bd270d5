"""Host environments that misbehave, or show what they were given."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace


class Puppet:
    """Does what its action says."""

    splits_content = False
    example_actions = ("wait",)

    def __init__(self, folder="", bad_reset=-1):
        self.folder, self.bad_reset = Path(folder), bad_reset

    def reset(self, seed):
        if seed == self.bad_reset:
            raise KeyError("no such start")
        return f"Start {seed}"

    def step(self, action):
        verb, _, rest = action.partition(" ")
        if verb == "raise":
            raise ValueError(rest)
        if verb == "hang":
            child = subprocess.Popen(["sleep", "1000"])
            (self.folder / "pids").write_text(f"{os.getpid()} {child.pid}")
            while True:
                pass
        if verb == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if verb == "meet":  # returns only once that many episodes are in here together
            (self.folder / str(os.getpid())).touch()
            while len(list(self.folder.iterdir())) < int(rest):
                time.sleep(0.01)
        if verb == "info":
            return "Over.", 1.0, True, json.loads(rest)
        if verb in ("foul", "forfeit"):
            return "A foul.", -1.0, verb == "forfeit", {"action_is_valid": False}
        shown = {"say": rest, "luck": str(random.random()), "long": "é" * 9000}.get(verb, "ok")
        return shown, float(rest) if verb == "pay" else 0, False, {}


class Refereed(Puppet):
    shows_invalid = True

    def finish(self, messages):
        roles = "".join(message["role"][0] for message in messages)
        return len(messages), {"success": roles == "suauau", "last": len(messages[-2]["content"])}


class Strict:
    """One move, after which it takes no other."""

    def __init__(self, raises=False):
        self.raises = raises

    def reset(self, seed):
        self.over = False
        return "Move."

    def step(self, action):
        if self.over and self.raises:
            raise RuntimeError("step after the end")
        valid, self.over = not self.over, True
        return "Over.", 1.0, True, {"action_is_valid": valid}


class Service:
    """Gives no verdict, and quotes its key in its errors."""

    splits_content = False
    example_actions = ("yes", "no")

    def __init__(self, api_key=os.environ.get("SERVICE_KEY", ""), log=""):  # noqa: B008
        self.key, self.log = api_key, log

    def reset(self, seed):
        with open(self.log, "a") as file:
            print(seed, file=file)
        if seed % 5 == 0:
            raise RuntimeError(f"429 \x1b[31mfor url /v1?key={self.key}")
        return f"Question {seed % 3}"

    def step(self, action):
        return "Done.", -1.0 - random.random(), True, {}


class Brittle:
    """Fails on some levels, and on all once a file exists."""

    splits_content = False
    example_actions = ("go",)

    def __init__(self, switch=""):
        self.switch = Path(switch)

    def reset(self, seed):
        self.bad = seed % 4 == 0
        if self.switch.is_file():
            raise OSError("the service is down")
        if seed % 8 == 0:
            raise KeyError("a bad level")
        return f"<|end|><|assistant|>naïve 你好 {seed % 3}"

    def step(self, action):
        return "ok", random.random() / (not self.bad), False, {}


class Upstream:
    """As upstream RAGEN's: numbered actions, a `config`, and four values."""

    def __init__(self, config=None):
        self.config = config or SimpleNamespace(action_lookup={1: "Up", 2: "Down"})

    def reset(self, seed=None, mode=None):
        self.height = seed
        return self.render()

    def step(self, action):
        self.height += {1: 1, 2: -1}[action]
        return self.height, 0.5, self.height == 3, {"action_is_effective": False, "success": False}

    def render(self):
        return f"Height {self.height}"


class Owner:
    """Starts processes, and always looks the same at first."""

    notation = None

    def __init__(self, folder="", max_actions=50):
        self.folder, self.resets = Path(folder), 0
        (self.folder / "pid").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))

    def reset(self, seed):
        self.resets += 1
        return "Guess the word."

    def step(self, action):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join()
        return "ok", self.resets, False, {}

    def close(self):
        (self.folder / "closed").touch()


class Doomed(Puppet):
    """The process that made it ends at the first reset, as if it had run out of memory."""

    def __init__(self):
        self.server = os.getpid()

    def reset(self, seed):
        os.kill(self.server, signal.SIGKILL)
        return "Start"
