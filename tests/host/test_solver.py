"""A host class's `solver_action`, as an agent, a baseline and a warm start."""

import jax
import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.errors import InputError
from ragen_jax.rollout.scripted import read_texts
from ragen_jax.training.experiment import build_experiment
from tests.cli.small_run import ROOT
from tests.host.helpers import TINY

CONFIG = str(ROOT / "examples/config.py")
GAME = '''
class Unsolved:
    """Count down from 3 or 4. Its demonstrations never do."""

    splits_content = False

    def reset(self, seed):
        self.left = 3 + seed % 2
        return f"Say {self.left}"

    def step(self, action):
        self.left -= action == str(self.left)
        return f"Say {self.left}", float(not self.left), not self.left, {"success": not self.left}

    def demonstrate(self, rng, count):
        return f"At {self.left}", ["wait"] * count


class Solved(Unsolved):
    def solver_action(self):
        return str(self.left)


class Wrong(Unsolved):
    def solver_action(self):
        return [self.left]
'''


@pytest.fixture(autouse=True)
def _game(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game.py").write_text(GAME)


def settings(name, **changes):
    return TINY | {"envs.Mine.type": f"game.py:{name}", "rollout.max_turns": 4} | changes


def config(name, **changes):
    return ragen_jax.load_config(CONFIG, settings(name, **changes))


@pytest.mark.parametrize(("turns", "share"), [(4, "100.0%"), (3, " 50.0%")])
def test_the_solver_is_an_agent_and_a_baseline(turns, share, capsys):
    own = settings("Solved", **{"rollout.max_turns": turns})
    flags = [f"--config.{name}={value}" for name, value in own.items()]
    assert main(["eval", f"--config={CONFIG}", "--agent=solver", *flags]) == 0
    printed = capsys.readouterr().out
    assert f"agent          {share}" in printed and f"solver         {share}" in printed
    assert "shortest" not in printed


@pytest.mark.parametrize(
    ("actions", "answer"), [("solver", "1"), ("naive", "wait || wait")], ids=["solver", "naive"]
)
def test_the_warm_start_shows_the_solver_only_on_request(actions, answer):
    experiment = build_experiment(config("Solved", **{"warm_start.actions": actions}))
    shown = experiment.method.demonstrate(experiment.demonstrations, jax.random.key(0), 0)
    assert shown.success.tolist() == [actions == "solver"] * 2
    for replies in read_texts(shown.replies):
        assert replies[-1].startswith("At ") and replies[-1].endswith(f">{answer}</answer>")


def test_a_missing_or_faulty_solver_is_named():
    with pytest.raises(InputError, match="Mine has no solver agent"):
        ragen_jax.evaluate(config("Unsolved"), agent="solver")
    with pytest.raises(InputError, match="Mine has no method solver_action"):
        build_experiment(config("Unsolved", **{"warm_start.actions": "solver"}))
    with pytest.raises(InputError, match=r"solver_action returned \[\d\], and not text"):
        ragen_jax.evaluate(config("Wrong"), agent="solver")
