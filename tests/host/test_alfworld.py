"""Games of our own in ALFWorld's format, played by its real engine."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.envs.host.alfworld.env import Alfworld
from ragen_jax.envs.host.alfworld.games import find_games, splits_folder
from ragen_jax.envs.host.alfworld.smoke import write_smoke_games
from ragen_jax.errors import InputError
from tests.cli.small_run import ROOT, assert_refused
from tests.host.helpers import act, games

pytestmark = pytest.mark.filterwarnings("ignore:Alfworld. this is its smoke set")


def fetch(thing, place, closed=False):
    return [f"go to {place} 1", *[f"open {place} 1"] * closed, f"take {thing} from {place} 1"]


def leave(thing, place, closed=False):
    return [f"go to {place} 1", *[f"open {place} 1"] * closed, f"move {thing} to {place} 1"]


def treat(verb, thing, place):
    return [f"go to {place} 1", f"{verb} {thing} with {place} 1"]


def treated(verb, wrong_verb, thing, source, target):
    """With the right treatment, and with another."""
    places = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
    start = fetch(thing, source, closed=source in ("cabinet", "fridge"))
    end = leave(thing, target, closed=target == "cabinet")
    return [start + treat(x, thing, places[x]) + end for x in (verb, wrong_verb)]


def lit(thing, source, lamp):
    """With the thing in hand, and without."""
    start, end = fetch(thing, source, closed=True), [f"go to {lamp} 1", "use desklamp 1"]
    return start + end, start[:-1] + end


BOOK, APPLE = fetch("book 1", "shelf"), fetch("apple 1", "countertop")
PEN = fetch("pen 2", "desk")
# Of each game, a script that wins, and a near miss of admissible actions.
SCRIPTS = {
    "train/pick": (BOOK + leave("book 1", "desk"), BOOK + leave("book 1", "drawer", True)),
    "train/look": lit("watch 1", "drawer", "desk"),
    "train/clean": treated("clean", "heat", "plate 1", "cabinet", "countertop"),
    "train/heat": treated("heat", "clean", "egg 1", "fridge", "countertop"),
    "train/cool": treated("cool", "heat", "mug 1", "countertop", "cabinet"),
    "train/pick2": (
        PEN + leave("pen 2", "shelf") + fetch("pen 1", "drawer", True) + leave("pen 1", "shelf"),
        PEN + leave("pen 2", "shelf"),
    ),
    "valid_seen/pick": (
        APPLE + leave("apple 1", "fridge", True),
        fetch("mug 1", "countertop") + leave("mug 1", "fridge", True),
    ),
    "valid_seen/heat": treated("heat", "cool", "mug 1", "countertop", "cabinet"),
    "valid_seen/pick2": (PEN + leave("pen 2", "drawer", True), PEN + leave("pen 2", "shelf")),
    "valid_unseen/look": lit("keychain 1", "safe", "sidetable"),
    "valid_unseen/clean": treated("clean", "cool", "bowl 1", "diningtable", "shelf"),
    "valid_unseen/cool": treated("cool", "clean", "potato 1", "shelf", "diningtable"),
}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))  # which the package makes as it is imported


def reply(action):
    return f"<think></think><answer>{action}</answer>"


@pytest.mark.full
def test_each_game_is_won_by_a_script_and_lost_by_a_wrong_one(capsys):
    root = write_smoke_games(Path("games"))
    assert {str(x.parent.relative_to(root)) for x in root.rglob("*.tw-pddl")} == set(SCRIPTS)
    attempts = [
        {"level": level, "responses": list(map(reply, script))}
        for level, scripts in SCRIPTS.items()
        for script in scripts
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, attempts)))
    assert main(["score", "--config=alfworld", "--input=in.jsonl"]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    for number, (attempt, result) in enumerate(zip(attempts, results, strict=True)):
        expected = (False, 0) if number % 2 else (True, 10)
        assert (result["success"], result["total_reward"]) == expected, attempt
        assert [x["effective"] for x in result["turns"]] == [True] * len(attempt["responses"])


@pytest.mark.full
def test_success_by_split_and_type():
    config = ragen_jax.load_config("alfworld")
    solved = ragen_jax.evaluate(config, agent="solver").metrics
    assert solved["Alfworld/success"] == solved["AlfworldOOD/success"] == 1

    def only_the_apple(chats):
        """Every other game gets no readable reply at all."""
        action = reply(script.pop(0)) if script else ""
        return [action if "bring the apple" in chat[-1]["content"] else "?" for chat in chats]

    script = list(SCRIPTS["valid_seen/pick"][0])
    metrics = ragen_jax.evaluate(config, agent=only_the_apple).metrics
    assert {name: x for name, x in metrics.items() if "/success_" in name} == {
        "Alfworld/info/success_pick": 1,
        "Alfworld/info/success_heat": 0,
        "Alfworld/info/success_pick2": 0,
        "AlfworldOOD/info/success_look": 0,
        "AlfworldOOD/info/success_clean": 0,
        "AlfworldOOD/info/success_cool": 0,
    }


@pytest.mark.full
def test_an_action_that_is_not_listed_is_answered_and_uses_the_budget():
    with games(Alfworld, [0], task_types="pick", max_actions=2) as batch:
        (episode,) = batch.episodes
        (turn,) = act(batch, "fly to the moon")
        assert (turn.reward, turn.penalty, turn.effective) == (0, 0, False)
        assert episode.observation == (
            "Task: bring the book to the desk.\nNothing happens.\n\nAdmissible actions: "
            "[go to desk 1, go to drawer 1, go to shelf 1, help, inventory, look]"
        )
        assert act(batch, "look")[0].effective and episode.done and not episode.success


@pytest.mark.full
def test_the_solver_wins_from_wherever_random_play_leaves_off():
    env, rng, carrying = Alfworld(score=1.0), random.Random(0), 0
    for seed in range(2 * env.task_count):
        shown, done = env.reset(seed), False
        for _ in range(30):
            if not done:
                shown, reward, done, _ = env.step(env.random_action(rng))
        carrying += "move " in shown
        for _ in range(12):
            if not done:
                _, reward, done, info = env.step(env.solver_action())
                assert info["action_is_effective"]
        assert (reward, done) == (1, True)
    assert carrying >= 3


@pytest.mark.full
def test_alfworlds_own_loader_finds_these_games_and_shows_the_same_text():
    from alfworld.agents.environment.alfred_tw_env import AlfredTWEnv

    root = write_smoke_games(Path("download/json_2.1.1"))
    theirs = AlfredTWEnv(
        {
            "env": {"goal_desc_human_anns_prob": 0, "task_types": [3], "expert_type": "planner"}
            | {"domain_randomization": False},
            "dataset": {"eval_ood_data_path": str(root / "valid_unseen"), "num_eval_games": -1},
            "general": {"training_method": "dqn"},
            "rl": {"training": {"max_nb_steps_per_episode": 50}},
        },
        "eval_out_of_distribution",
    )
    ours = Alfworld("download", "valid_unseen", "clean", split="val")
    assert [str(game.file) for game in ours.games] == theirs.game_files and not ours.notice
    engine = theirs.init_env(batch_size=1)
    assert ours.reset(0).split("\n")[1] in engine.reset()[0][0]
    for action in ("sing", *SCRIPTS["valid_unseen/clean"][0]):
        (text,), _, (over,), infos = engine.step([action])
        shown, _, done, _ = ours.step(action)
        listed = ", ".join(infos["admissible_commands"][0])
        assert shown.endswith(f"\n{text}\n\nAdmissible actions: [{listed}]") and done == over
    assert done


@pytest.mark.full
def test_the_text_does_not_depend_on_the_process():
    program = (
        "from ragen_jax.envs.host.alfworld.env import Alfworld; env = Alfworld(); "
        "print(env.reset(0), env.step('go to countertop 1'))"
    )
    command, own = [sys.executable, "-c", program], os.environ | {"PYTHONPATH": str(ROOT)}
    first, second = (
        subprocess.check_output(command, env=own | {"PYTHONHASHSEED": x}) for x in "12"
    )
    assert first == second and b"apple 1" in first


@pytest.mark.full
def test_a_broken_game_and_an_unknown_level_are_named():
    env = Alfworld(str(write_smoke_games(Path("games"))))
    file = Path("games/train/heat/game.tw-pddl")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pddl_problem": "(define"}))
    with pytest.raises(InputError, match=r"train/heat/game\.tw-pddl cannot be played"):
        env.load("train/heat")
    for level in ("train/iron", "../games/train/pick", str(Path("games/train/pick").absolute())):
        with pytest.raises(InputError, match="not the folder of a game, as train/clean is"):
            env.load(level)


@pytest.mark.full
def test_a_game_that_windows_has_saved_plays_the_same():
    env = Alfworld(str(write_smoke_games(Path("games"))))
    file, clean = Path("games/train/heat/game.tw-pddl"), env.load("train/heat")
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding)
        assert env.load("train/heat") == clean


def write_game(folder, task_type="pick_and_place_simple", **changes):
    Path(folder).mkdir(parents=True)
    game = {"pddl_domain": "", "pddl_problem": "", "grammar": "", "solvable": True} | changes
    Path(folder, "game.tw-pddl").write_text(json.dumps(game))
    targets = {"object_target": "Egg", "parent_target": "Safe", "toggle_target": "DeskLamp"}
    Path(folder, "traj_data.json").write_text(
        json.dumps({"task_type": task_type, "pddl_params": targets})
    )


def test_which_folders_are_games():
    root = Path("movable/json_2.1.1")  # such a word counts only below the data's folder
    for folder in ("b/1", "a/2", "a/1", "AppleSliced/1", "with_movable_recep/1", "bare/1"):
        write_game(root / "train" / folder)
    (root / "train/bare/1/traj_data.json").unlink()
    write_game(root / "train/stuck/1", solvable=False)
    write_game(root / "train/other/1", "pick_and_stack")
    write_game(root / "train/lamp/1", "look_at_obj_in_light")
    assert splits_folder("movable") == splits_folder(str(root)) == root

    def found(*types):
        return ["/".join(x.file.parts[3:5]) for x in find_games(root, "train", types)]

    assert found("pick", "look") == ["a/1", "a/2", "b/1", "lamp/1"]
    assert found("look") == ["lamp/1"]
    with pytest.raises(InputError, match="train has no solvable game of the types heat"):
        found("heat")
    write_game(root / "train/z/1", grammar=None)
    with pytest.raises(InputError, match=r"z/1/game\.tw-pddl has no text under 'grammar'"):
        found("pick")
    with pytest.raises(InputError, match="alfworld-download"):
        splits_folder("nowhere")


def test_linked_folders_are_games_too():
    write_game("download/b/1")
    write_game("subset/train/a/1")
    Path("subset/train/b").symlink_to(Path("download/b").absolute())
    found = find_games(Path("subset"), "train", ["pick"])
    assert [str(x.file.parent) for x in found] == ["subset/train/a/1", "subset/train/b/1"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("val_split=test", "valid_seen or valid_unseen"),
        ("task_types=pick,iron", "some of pick,look"),
        ("score=0", "above 0"),
    ],
)
def test_bad_settings(setting, words, capsys):
    status = main(["config", "--config=alfworld", f"--config.envs.Alfworld.{setting}"])
    assert_refused(status, capsys, setting.split("=")[0], words)


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_downward", None)
    with pytest.raises(InputError, match=r"pip install 'ragen-jax\[alfworld\]'"):
        Alfworld()


def test_upstreams_name():
    config = ragen_jax.load_config("_9_alfworld")
    rollout, algorithm = config.rollout, config.algorithm
    assert config.model.path == "Qwen/Qwen2.5-1.5B-Instruct"
    assert (algorithm.estimator, algorithm.kl_estimator, algorithm.kl_coef) == ("gae", "k3", 0.01)
    assert (rollout.context_mode, rollout.window, rollout.max_turns) == ("single_turn", 3, 50)
    assert (rollout.max_actions_per_turn, rollout.max_reply, rollout.max_context) == (1, 512, 2560)
    builtin = ragen_jax.load_config("_9_alfworld", {"model_path": "builtin"})
    assert builtin.model.path == "builtin"


@pytest.mark.filterwarnings("ignore:These keys")
def test_upstreams_own_tags(reference):
    tags = {"es_manager.val.env_configs.tags": ["Alfworld", "AlfworldOOD"]}
    tags |= {"es_manager.val.env_configs.n_groups": [256, 256]}
    envs = ragen_jax.load_config(reference / "upstream/config/base.yaml", tags).envs
    assert (envs.Alfworld.val_split, envs.AlfworldOOD.val_split) == ("valid_seen", "valid_unseen")
    assert (envs.AlfworldOOD.max_actions, envs.AlfworldOOD.token_hint) == (50, 512)
