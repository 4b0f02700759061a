"""The page, in a real browser. Any request or error fails the test in which it comes."""

import math
import shutil
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from agentic_rl.core.episode import Failure
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.report.html import write_report
from agentic_rl.runtime.run_record import RunRecord
from tests.support.episodes import episode, failed, turn
from tests.support.reports import add_step, answer, said, start_run

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

MARKUP = '</script><img src=x onerror="document.title=1"><b>中文 😀 $data &amp;'
MARKED_NAME = "<i>b"
CALL = ToolCall("1", "search", {"query": MARKUP})
TIMES = {"time/rollout": 3.0, "time/train": 1.0, "time/step": 4.0}


def with_a_tool():
    turns = [said("q", "x", tool_calls=[CALL.as_json()]), said("found", "y", 0), said("anew", "z")]
    messages = [turns[0].message, CALL.result("a result"), turns[1].message]
    return episode(*turns, reward=0.5, messages=messages)


def gradient_run(folder):
    start_run(folder, trainer={"lr": 0.1}, run={"seed": 0})
    add_step(folder, 0, held_out=[answer("easy", "right", 1.0), answer("hard", "wrong", 0.0, 1)])
    broken = replace(failed(), failure=Failure("<u>Error", MARKUP + "\ud83d"))
    hostile = [answer(MARKUP, MARKUP, 0.25), broken]
    add_step(folder, 1, hostile, metrics=TIMES | {"policy/entropy": 2.0})
    cut = answer("q", "v", 0.0, finish="length")
    trained = {(0, 0): [2.0, -1.0, math.nan], (1, 0): [0.5], (1, 2): [-2.0]}
    metrics = TIMES | {"policy/entropy": math.nan, "policy/kl": 0.1, "logprob_gap/max": 1e-6}
    held_out = [answer("hard", "mended", 1.0), answer("easy", "right", 1.0, 1)]
    add_step(folder, 2, [answer("q", "123", 1.0), with_a_tool(), cut], held_out, trained, metrics)
    return folder


def remote_run(folder):
    start_run(folder, trainer={"lr": 0.2}, run={"seed": 0})
    (folder / "tokenizer.json").unlink()
    without_ids = replace(answer("q", "from afar", 1.0), turns=[turn([], [])])
    for step in range(1, 203):
        add_step(folder, step, [without_ids])
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # Chromium looks up its maker's hosts at every start.
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    runs = [gradient_run(folder / "a"), remote_run(folder / MARKED_NAME), start_run(folder / "new")]
    write_report(runs, folder / "report.html")
    return folder / "report.html"


@pytest.fixture
def visit(browser, report):
    page, faults = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("request", lambda r: r.is_navigation_request() or faults.append(r.url))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type != "error" or faults.append(message.text))

    def visit(tab):
        page.goto(f"{report.as_uri()}#{tab}")
        return page

    yield visit
    assert page.locator("main :is(img, script, u, i:not(.dot), a[href])").count() == 0
    page.close()
    assert faults == []


def drawn(page, title):
    """The chart, once it has been scrolled to."""
    figure = page.locator("figure", has=page.get_by_text(title, exact=True))
    figure.scroll_into_view_if_needed()
    expect(figure.locator(".main-svg").first).to_be_attached()
    return figure.locator(".plot")


def lines(plot):
    return plot.evaluate("p => Object.fromEntries(p.data.map(t => [t.name, t.customdata ?? t.y]))")


def test_an_embodied_runs_videos(browser, tmp_path):
    run, frames = (
        start_run(tmp_path / "robot"),
        [Image.new("RGB", (8, 8), c) for c in ("red", "blue")],
    )
    (run / "eval").mkdir(exist_ok=True)
    (run / "eval/step_000003.jsonl").touch()
    frames[0].save(run / "eval/step_000003.webp", append_images=frames[1:])
    write_report([run], report := tmp_path / "report.html")
    with browser.new_page() as page:
        page.goto(f"{report.as_uri()}#videos")
        expect(page.get_by_alt_text("The episode at step 3")).to_have_js_property("naturalWidth", 8)


def test_curves(visit):
    page = visit("curves")
    reward = drawn(page, "Training reward")
    assert lines(reward) == {"a": [0.25, 0.5], "&lt;i&gt;b": [1] * 202}
    page.get_by_label(MARKED_NAME).uncheck()
    assert list(lines(reward)) == ["a"]
    expected = {
        "Held-out reward": [0.5, 1],
        "Training: correct": [0.25, 0.333333],
        "Entropy": [2, None],
        "KL from the reference": [0.1],
        "Log-prob gap, largest": [1e-6],
        "Turns an episode": [1, 1.66667],
        "Truncated": [0, 0.333333],
        "Failures: <u>Error": [1, 0],
        "Rollout, s": [3, 3],
    }
    assert {title: lines(drawn(page, title))["a"] for title in expected} == expected
    expect(page.locator("[data-key='policy/entropy']")).to_contain_text("1 not finite")
    phases = drawn(page, "Seconds a step, by phase")
    assert phases.evaluate("p => p.data.slice(0, 2).map(t => t.x[0])") == [3, 1]

    page.get_by_label("Find a metric").fill("reward/mean")
    expect(page.locator("figure:visible")).to_have_count(1)
    point = drawn(page, "Training reward").locator(".point").first.bounding_box()
    page.mouse.move(point["x"] + 4, point["y"] + 2)
    expect(reward.locator(".hoverlayer")).to_contain_text("0.25")
    page.mouse.click(point["x"] + 4, point["y"] + 2)
    expect(page.locator(".detail h2")).to_have_text("Step 1, group 0")


def test_zooming_one_chart_zooms_all(visit):
    page = visit("curves")
    first, second = drawn(page, "Training reward"), drawn(page, "Spread of rewards")
    box = first.bounding_box()
    page.mouse.move(box["x"] + 120, box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 80, steps=3)
    page.mouse.up()
    page.wait_for_function("p => !p.layout.xaxis.autorange", arg=second.element_handle())
    ranges = [plot.evaluate("p => p.layout.xaxis.range") for plot in (first, second)]
    assert ranges[0] == ranges[1]
    assert 2 < ranges[0][0] < ranges[0][1] < 200


def test_a_groups_tokens_have_their_recorded_advantages(visit):
    page = visit("episodes")
    best, worst, forked = (page.locator(".cards .card").nth(n) for n in range(3))
    expect(best.locator(".token.trained")).to_have_text(["1", "2"])
    expect(best.locator(".token:not(.trained)")).to_have_text(["3"])
    expect(best.locator(".negative")).to_have_attribute("title", "advantage -1, log-prob -0.5")
    colours = best.locator(".token").evaluate_all(
        "all => all.map(t => getComputedStyle(t).backgroundColor)"
    )
    assert colours == ["rgba(16, 150, 110, 0.5)", "rgba(226, 80, 50, 0.31)", "rgba(0, 0, 0, 0)"]
    expect(worst.locator(".advantage")).to_have_text("not trained")
    expect(forked.locator(".token.trained")).to_have_text(["x", "z"])
    expect(forked.locator(".branch")).to_have_text("A new branch, from the start")
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]

    page.get_by_label("Show").select_option("messages")
    expect(forked.locator(".call")).to_have_text(f"calls searchquery{MARKUP}")
    expect(forked.locator("[data-role=tool]")).to_have_text("tool: searcha result")


def test_filters_and_text_that_looks_like_markup(visit):
    page = visit("episodes")
    matching = page.locator(".cards .card:not(.dimmed) header")
    page.fill("[name=reward-from]", "0.3")
    page.fill("[name=reward-to]", "0.9")
    expect(page.locator(".count")).to_have_text("1 episode in 1 group")
    expect(matching).to_contain_text("reward 0.5")
    page.fill("[name=reward-from]", "")
    page.fill("[name=step-to]", "1")
    expect(page.locator(".card .reply")).to_have_text(MARKUP)
    expect(page.locator(".task dd")).to_have_text(MARKUP)
    expect(page.locator(".detail .notice")).to_contain_text("no record of advantages")
    page.get_by_label("Status").select_option("failed")
    expect(page.locator(".detail")).to_have_text("No episode on this page matches.")
    page.fill("[name=reward-to]", "")
    expect(matching).to_contain_text("failed")
    expect(page.locator(".failure")).to_contain_text(f"<u>Error{MARKUP}")

    page.get_by_label("Status").select_option("any")
    page.select_option("[name=run]", MARKED_NAME)
    expect(page.locator(".notice")).to_contain_text("a sample: 200 of 202 episodes")
    expect(page.locator(".card [data-role=assistant]")).to_contain_text("from afar")
    page.select_option("[name=run]", "new")
    expect(page.locator(".detail")).to_contain_text("no training episodes yet")


def test_a_task_before_and_after_and_the_settings_that_differ(visit):
    page = visit("held-out")
    expect(page.locator(".count")).to_have_text("2 tasks: 1 better, 0 worse")
    replies = page.locator(".side [data-role=assistant] .text")
    expect(replies).to_have_text(["wrong", "mended"])
    page.locator(".picker").press("ArrowDown")
    expect(replies).to_have_text(["right", "right"])
    page.select_option("[name=run]", "new")
    expect(page.locator(".detail")).to_contain_text("no evaluations")
    page.get_by_role("link", name="Config").click()
    differences = page.locator(".config").first
    expect(differences.locator("tr", has_text="lr").locator("td")).to_contain_text(["0.1", "0.2"])


def test_a_failed_held_out_episode_is_shown_as_a_miss(browser, tmp_path):
    run = start_run(tmp_path / "run")
    add_step(run, 0, held_out=[answer("q", "right", 1.0), answer("q", "wrong", -1.0)])
    add_step(run, 1, held_out=[answer("q", "right", 1.0), failed()])
    write_report([run], file := tmp_path / "report.html")
    page = browser.new_page()
    page.goto(f"{file.as_uri()}#held-out")
    expect(page.locator(".count")).to_have_text("1 task: 0 better, 0 worse")
    expect(page.locator(".picker")).to_contain_text("0 → 0 (1 failed)")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator(".summary td").last).to_have_text("0 → 1")
    page.close()


def test_no_comparison_spans_a_change_in_the_scoring(browser, tmp_path):
    run = start_run(tmp_path / "run")
    for step, reward in enumerate([0.0, 8.0, 7.0]):
        add_step(run, step, held_out=[answer("q", "a", reward)])
    (run / "run.json").write_text(RunRecord(rescored_from={"eval/reward": [1]}).model_dump_json())
    write_report([run], file := tmp_path / "report.html")
    page = browser.new_page()
    page.goto(f"{file.as_uri()}#held-out")
    expect(page.locator(".count")).to_have_text("1 task: 0 better, 1 worse")
    page.select_option("[name=before]", "0")
    expect(page.locator(".count")).to_have_text("1 task")
    expect(page.locator("main")).to_contain_text("The scoring changed")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator(".summary td").nth(-2)).to_contain_text("8 → 7")
    page.close()
