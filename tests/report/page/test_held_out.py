import pytest
from playwright.sync_api import expect

from agentic_rl.runtime.run_record import RunRecord
from tests.support.episodes import failed
from tests.support.reports import add_step, answer, start_run

pytestmark = pytest.mark.slow


def test_a_task_before_and_after_and_the_settings_that_differ(visit, mixed):
    page = visit(mixed, "held-out")
    expect(page.locator(".count")).to_have_text("2 tasks: 1 better, 0 worse, 0 still wrong")
    replies = page.locator(".side [data-role=assistant] .text")
    expect(replies).to_have_text(["wrong", "mended"])
    page.locator(".picker").press("ArrowDown")
    expect(replies).to_have_text(["right", "right"])
    page.select_option("[name=run]", "new")
    expect(page.locator(".detail")).to_contain_text("no evaluations")
    page.get_by_role("link", name="Config").click()
    differences = page.locator(".config").first
    expect(differences.locator("tr", has_text="lr").locator("td")).to_contain_text(["0.1", "0.2"])


def test_no_comparison_spans_a_change_in_the_scoring(visit, report_of, tmp_path):
    run = start_run(tmp_path / "run")
    for step, reward in enumerate([0.0, 8.0, 7.0]):
        add_step(run, step, held_out=[answer("q", "a", reward)])
    (run / "run.json").write_text(RunRecord(rescored_from={"eval/reward": [1]}).model_dump_json())
    page = visit(report_of(run), "held-out")
    expect(page.locator(".count")).to_have_text("1 task: 0 better, 1 worse, 0 still wrong")
    page.select_option("[name=before]", "0")
    expect(page.locator(".count")).to_have_text("1 task")
    expect(page.locator("main")).to_contain_text("The scoring changed")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator(".summary td").nth(-2)).to_contain_text("8 → 7")


def test_a_failed_held_out_episode_is_shown_as_a_miss(visit, report_of, tmp_path):
    run = start_run(tmp_path / "run")
    add_step(run, 0, held_out=[answer("q", "right", 1.0), answer("q", "wrong", -1.0)])
    add_step(run, 1, held_out=[answer("q", "right", 1.0), failed()])
    page = visit(report_of(run), "held-out")
    expect(page.locator(".count")).to_contain_text("1 task: 0 better, 0 worse")
    expect(page.locator(".picker")).to_contain_text("0 → 0 (1 failed)")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator(".summary td").last).to_have_text("0 → 1")


def test_tasks_are_counted_filtered_and_searched(visit, evaluated):
    page = visit(evaluated, "held-out")
    numbers = page.locator(".picker td:first-child")
    expect(page.locator(".count")).to_have_text(
        "60 tasks: 8 better, 1 worse, 2 still wrong. Failed episodes: 0 before, 1 after"
    )
    for outcome, expected in {"still wrong": ["5", "47"], "worse": ["9"], "failed": ["5"]}.items():
        page.get_by_label("Outcome").select_option(outcome)
        expect(numbers).to_have_text(expected)
    page.get_by_label("Outcome").select_option("any")
    page.fill("[name=reward-to]", "0")
    expect(numbers).to_have_text(["5", "47", "9"])
    page.fill("[name=text]", "2-47")
    expect(numbers).to_have_text(["47"])
    expect(page.locator(".side").last.locator("mark")).to_have_text("2-47")


def test_the_open_task_stays_open_when_an_evaluation_changes(visit, evaluated):
    page = visit(evaluated, "held-out?outcome=better")
    replies = page.locator(".side [data-role=assistant] .text")
    page.get_by_role("cell", name="task 2", exact=True).click()
    page.select_option("[name=after]", "1")  # where it is not yet better
    expect(replies).to_have_text(["reply 0-2.", "reply 1-2."])
    page.select_option("[name=after]", "2")
    page.select_option("[name=before]", "1")
    expect(replies).to_have_text(["reply 1-2.", "reply 2-2."])
    expect(page.locator(".picker .open")).to_contain_text("task 2")
