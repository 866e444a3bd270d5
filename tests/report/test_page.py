"""The report in headless Chromium."""

import shutil
from xml.etree import ElementTree

import pytest

from ragen_jax.cli.main import main
from tests.envs import plain_2048
from tests.envs.test_rubikscube import AFTER_R
from tests.report.samples import MARKUP, SAMPLE, episode, write_episodes, write_run

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of all in `tmp_path`. It must raise no error and load nothing else."""
    page, faults, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def show():
        assert main(["report", str(tmp_path)]) == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert faults == [] and requests == [(tmp_path / "report.html").as_uri()]


def heights(shape):
    return [float(point.split(",")[1]) for point in shape.get_attribute("points").split()]


def test_curves_overlay_runs_with_seeds_as_a_band(show, tmp_path):
    for seed, success in ((1, 0.5), (2, 1.0)):
        write_run(tmp_path / f"snr-{seed}", success, recipe="snr", **{"seed.train": seed})
    write_run(tmp_path / "<b>usual", 0.0)
    page = show()
    assert page.locator("figure").count() == 10 and page.locator(".path").count() == 2
    assert "25% → 75%" in page.inner_text("#runs") and "<b>usual" in page.inner_text("#runs")

    assert page.get_by_label("custom/<i>").locator(".mean").count() == 2

    figure = page.locator("figure").first
    (quarter, zero), (_, mean) = map(heights, figure.locator(".mean").all())
    band = heights(figure.locator(".band"))
    shares = [(zero - y) / (zero - quarter) / 4 for y in (mean, *band)]
    assert shares == pytest.approx([0.75, 0.25, 0.5, 1.0, 0.25], abs=0.01)

    for kind in ("SVG", "PNG"):
        with page.expect_download() as download:
            figure.get_by_role("button", name=kind).click()
        download.value.save_as(tmp_path / kind)
    assert "<b>usual" in ElementTree.parse(tmp_path / "SVG").getroot().itertext()
    assert (tmp_path / "PNG").read_bytes().startswith(b"\x89PNG")
    page.get_by_label("snr (2 seeds)").uncheck()
    assert page.locator(".band").count() == 0


def test_a_games_score_has_a_curve_beside_its_success(show, tmp_path):
    records = [
        {"step": step, "val/tiles/success": 0.0, "val/tiles/final_score": score}
        for step, score in enumerate([1000.0, 2000.0, 1250.0])
    ]
    write_episodes(write_run(tmp_path / "run", 0.0) / "metrics.jsonl", records)
    page = show()
    assert page.get_by_label("Validation success, tiles").locator(".mean").count() == 1
    figure = page.get_by_label("Validation score, tiles")
    first, highest, last = heights(figure.locator(".mean"))
    assert highest < first and (first - last) / (first - highest) == pytest.approx(0.25, abs=0.01)
    assert "%" not in figure.text_content()


def test_training_is_stepped_through_with_a_groups_episodes_side_by_side(show, tmp_path):
    def played(step, group, advantage):
        line = episode(success=bool(advantage), reasoning=f"{MARKUP} at {step}")
        own = {"step": step, "group_id": group, "kept": advantage is not None}
        return line | {"metadata": line["metadata"] | own | {"advantage": advantage}}

    (saved := write_run(tmp_path / "run", 0.5) / "rollouts/train").mkdir(parents=True)
    for step in (2, 10):
        groups = [(3, 0.5), (3, -step), (3, 0), (7, None), (7, None)]
        write_episodes(saved / f"{step}.jsonl", [played(step, *x) for x in groups])
    page = show()
    advantages = page.locator("#side-by-side .advantage")
    assert page.inner_text("#saved-number") == "Step 2"
    assert advantages.all_inner_texts() == ["Advantage +0.5", "Advantage -2", "Advantage 0"]
    assert len({x.bounding_box()["y"] for x in advantages.all()}) == 1
    page.get_by_label("Next step").click()
    assert f"{MARKUP} at 10" in page.inner_text("#side-by-side")
    assert page.get_by_label("Next step").is_disabled() and not page.evaluate("window.obeyed")
    page.get_by_role("button", name="group 7 · dropped").click()
    assert advantages.all_inner_texts() == ["Not trained on"] * 2


def test_a_collapse_shows_as_a_verdict_a_mark_and_reasonings_side_by_side(show, tmp_path):
    run, steps = write_run(tmp_path / "run", 0.5), []
    for step, information, alarm in [(1, 3.0, 0), (2, 1.5, 1), (3, 0.3, 1), (4, 0.3, 0), (5, 0, 1)]:
        regime = "template collapse" if step > 2 else "diverse reasoning"
        measures = {"mi_seq_estimate": information, "mi_upper_bound": 3, "regime": regime}
        measures |= {"conditional_entropy_est": 1, "retrieval_accuracy": 1 / step}
        steps.append({"step": step, "alarm/template_collapse": alarm})
        steps[-1] |= {f"{SAMPLE}/{name}": value for name, value in measures.items()}
    write_episodes(run / "metrics.jsonl", steps)

    def asked(question, reasoning):
        line = episode(reasoning=reasoning)
        line["messages"][1]["content"] = question
        return line

    (run / "rollouts").mkdir()
    planned = asked("Plan: <strategy>go</strategy>\nb", "about b")
    planned["metadata"]["strategy"] = "go"
    write_episodes(run / "rollouts/before.jsonl", [planned, asked("a", MARKUP)])
    write_episodes(run / "rollouts/latest.jsonl", [asked(x, "Let me see.") for x in "aabc"])
    page = show()
    assert page.locator("#verdicts td").all_inner_texts()[1:] == [
        "Yes: its reasoning varies, but not with the input.",
        "100% → 0%",
        "100% → 20%",
        "Template collapse at step 2",
    ]
    figure = page.get_by_label("Mutual information, nats")
    assert [x[-6:] for x in figure.locator(".warning").all_text_contents()] == ["step 2", "step 5"]
    assert set(heights(figure.locator(".guide"))) == {heights(figure.locator(".mean"))[0]}
    assert page.locator("#samples td").all_inner_texts() == [
        *("a", f"{MARKUP} 0", "Let me see. 0"),
        *("b", "about b 0", "Let me see. 0"),
        *("c", "not played", "Let me see. 0"),
    ]
    assert "inputs: 3 · distinct reasonings: 1" in page.inner_text("#samples")


def test_the_browser_steps_through_turns_and_filters(show, tmp_path):
    lines = [episode("AB"[n % 2], success=n % 4 == 0) for n in range(5120)]
    write_episodes(tmp_path / "a.jsonl", lines)
    page = show()

    def middle_row(pane):
        return [cell.get_attribute("data-kind") for cell in page.locator(f"{pane} g").all()[7:11]]

    assert page.inner_text("#count").startswith("5120 episodes · 25% success")
    assert middle_row("#before") == ["player", "floor", "box", "target"]
    page.get_by_label("Next turn").click()
    assert middle_row("#after") == ["floor", "floor", "player", "box on target"]
    assert page.inner_text("#reasoning pre") == "box right; 1"
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".action") == "Right"

    page.select_option("#tag", "A")
    page.select_option("#outcome", "failure")
    assert page.inner_text("#count").startswith("1280 episodes · 0% success")
    page.get_by_label("Next page").click()
    assert page.inner_text("#page") == "2 / 64" and page.locator("#list button").count() == 20
    page.select_option("#outcome", "truncated")
    assert page.inner_text("#count") == "No episode matches." and page.is_hidden("#viewer")


def test_a_strategy_and_its_flagged_turns_are_shown(show, tmp_path):
    line = episode()
    line["metadata"] |= {"strategy": MARKUP, "judgment": "[2]"}
    line["metadata"]["turns"][1]["flagged"] = True
    write_episodes(tmp_path / "a.jsonl", [episode(), line])
    page = show()
    assert page.locator("#strategy").count() == 0
    page.select_option("#outcome", "flagged turn")
    assert (page.inner_text("#strategy pre"), page.inner_text("#judgment pre")) == (MARKUP, "[2]")
    page.get_by_role("button", name="Turn 2 ⚑").click()
    assert "flagged" in page.inner_text("#actions")


def test_a_sudoku_is_drawn_and_failed_environments_can_be_found(show, tmp_path):
    line = episode()
    line["messages"][1]["content"] = "1 . 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 .\nActions left: 4"
    line["metadata"]["env_failed"] = True
    write_episodes(tmp_path / "a.jsonl", [episode(), line])
    page = show()
    page.select_option("#outcome", "environment failed")
    assert page.locator("#before [data-kind=cell]").count() == 16
    assert page.text_content("#before svg") == "13434122143432"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (plain_2048.shown([[0, 2], [1024, 4]], 8), ["", "2", "1024", "4"]),
        (AFTER_R, list("WGWG" + "OOGYRRWB" * 2 + "YBYB")),
    ],
    ids=["2048", "cube"],
)
def test_2048_and_the_cube_are_drawn(show, tmp_path, message, expected):
    line = episode()
    line["messages"][1]["content"] = message
    write_episodes(tmp_path / "a.jsonl", [line])
    cells = show().locator("#before [data-kind]").all()
    cells.sort(key=lambda cell: (cell.bounding_box()["y"], cell.bounding_box()["x"]))
    assert [cell.text_content() for cell in cells] == expected


def test_markup_is_shown_as_typed(show, tmp_path):
    write_episodes(tmp_path / "a.jsonl", [episode(MARKUP, reasoning=MARKUP)])
    page = show()
    page.get_by_label("Next turn").click()
    assert page.inner_text("#reasoning pre") == f"{MARKUP} 1"
    assert page.inner_text(".action") == MARKUP
    assert page.text_content("#system pre") == f"Push. {MARKUP}"
    assert page.evaluate("window.obeyed") is None and page.locator("img").count() == 0


def test_a_file_with_only_upstreams_fields_is_shown(show, tmp_path):
    line = episode() | {"metadata": {"success": False, "total_reward": 0.0}}
    line["messages"][1]["content"] = "Turn 1:\nState:\nP_O\n__G\nYou have 5 actions left."
    write_episodes(tmp_path / "a.jsonl", [line])
    page = show()
    assert page.locator("#before [data-kind=hole]").count() == 1
    assert page.inner_text(".action") == "Right"


def test_calls_and_results_are_shown_as_text(show, tmp_path):
    call = f'{{"name": "find", "arguments": {{"x": "{MARKUP}"}}}}'
    said = [("user", "Where?"), ("assistant", f"<tool_call>{call}</tool_call>")]
    said += [("tool", MARKUP), ("assistant", "Here.")]
    line = episode() | {"tools": [{"function": {"name": "find", "description": MARKUP}}]}
    line["messages"] = [{"role": role, "name": "find", "content": text} for role, text in said]
    line["metadata"]["turns"][0]["actions"] = [call]
    write_episodes(tmp_path / "a.jsonl", [line])
    page = show()
    assert call in page.inner_text("#actions") and f"find returned: {MARKUP}" in page.inner_text(
        "#after"
    )
    assert "description" in page.text_content("#tools") and not page.evaluate("window.obeyed")
