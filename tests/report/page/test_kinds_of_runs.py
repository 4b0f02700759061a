"""Runs from the first release, and resumed, branched and embodied ones."""

from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

from agentic_rl.loop.records import Records
from tests.loop.timed_steps import run_steps
from tests.report.page.charts import drawn, lines, position
from tests.report.page.runs import TIMES
from tests.support.episodes import episode
from tests.support.released import released_project
from tests.support.reports import add_step, answer, start_run

pytestmark = pytest.mark.slow


def test_every_tab_shows_a_run_of_the_first_release(visit, report_of, tmp_path):
    page = visit(report_of(released_project(tmp_path) / "runs/grpo"), "curves")
    expect(page.locator(".problems")).to_have_count(0)
    assert lines(drawn(page, "Held-out reward")) == {"grpo": [0.52, 0.36]}
    plot = drawn(page, "Step, s")
    page.mouse.click(*position(plot, 1, lines(plot)["grpo"][0]))  # it has no timeline to open
    expect(page.locator(".detail h2")).to_have_text("Step 1, group 0")
    expect(page.locator(".card .token.trained").first).to_be_visible()
    expected = {
        "Before and after": "2 tasks: 0 better, 1 worse",
        "Timeline": "No step of this run has a timeline",
        "Config": "/old/project/model",
    }
    for name, text in expected.items():
        page.get_by_role("link", name=name).click()
        expect(page.locator("main > div:visible")).to_contain_text(text)


def test_a_resumed_run_shows_only_the_second_try_of_a_step(visit, report_of, tmp_path):
    run = run_steps(start_run(tmp_path / "run"), [1], steps=3)
    Records(run).forget_from(2)
    add_step(run, 2, [answer("q", "again", 0.5)], metrics=TIMES)
    page = visit(report_of(run), "curves")
    assert lines(drawn(page, "Training reward")) == {"run": [1, 0.5]}
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".picker td:first-child")).to_have_text(["2", "1"])
    expect(page.locator(".card .reply")).to_have_text("again")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".picker:visible td:first-child")).to_have_text(["1"])


def test_a_branched_runs_times_are_those_of_its_own_steps(visit, report_of, tmp_path):
    run = start_run(tmp_path / "branch")
    for step in range(1001, 1203):
        add_step(run, step, [answer("q", "r", 1.0)], metrics=TIMES)
    page = visit(report_of(run), "curves")
    phases = drawn(page, "Seconds a step, by phase")
    assert phases.evaluate("p => p.data.slice(0, 2).map(t => t.x[0])") == [3, 1]
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".notice").first).to_contain_text("from 200 of 202 steps")


def embodied_run(folder, video_size=(8, 8), policy_path=None):
    start_run(folder, policy={"kind": "mlp", "path": policy_path})
    played = replace(episode(reward=-7.5), turns=[], metrics={"length": 10, "success": 1.0})
    add_step(folder, 3, [played], held_out=[played])
    first, second = (Image.new("RGB", video_size, colour) for colour in ("red", "blue"))
    first.save(folder / "eval/step_000003.webp", append_images=[second])
    return folder


def test_an_embodied_run_has_its_policy_and_each_episodes_metrics(visit, report_of, tmp_path):
    runs = embodied_run(tmp_path / "a"), embodied_run(tmp_path / "b", policy_path="own.py:Linear")
    page = visit(report_of(*runs), "episodes?text=success 1")
    expect(page.locator(".card header div")).to_have_text("oklength 10 · success 1 · line 1")
    expect(page.locator("mark")).to_have_text("success 1")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator(".summary td:nth-child(2)")).to_have_text(["mlp", "Linear"])


@pytest.mark.parametrize("size", [(8, 8), (1280, 720)])
def test_a_video_of_any_size_can_be_seen_on_a_phone(visit, report_of, tmp_path, size):
    page = visit(report_of(embodied_run(tmp_path / "robot", size)), "videos")
    page.set_viewport_size({"width": 375, "height": 700})
    video = page.get_by_alt_text("The episode at step 3")
    expect(video).to_have_js_property("naturalWidth", size[0])
    assert 250 < video.bounding_box()["width"] <= 355
    for link in page.locator("nav a").all():
        expect(link).to_be_in_viewport(ratio=1)
