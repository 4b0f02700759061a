import time

import pytest
from playwright.sync_api import expect

from agentic_rl.report import live_report
from tests.report.page.charts import address_of, drawn, lines, steps_shown, zoom
from tests.report.page.runs import MARKED_NAME
from tests.support.reports import add_step, answer, runs_in, start_run

pytestmark = pytest.mark.slow


def seen(page):
    """The open tab's text, and the state of its controls."""
    tab = page.locator("main > div:visible")
    controls = tab.locator("input, select").evaluate_all(
        "all => all.map(c => [c.value, c.checked])"
    )
    return tab.inner_text(), controls


def sent_on(page, visit, report):
    return visit(report, address_of(page))


@pytest.mark.parametrize(
    ("tab", "typed", "chosen"),
    [
        (
            "episodes",
            {"text": "a & #b=%", "step-from": "2", "reward-to": "1"},
            {"status": "ok", "in": "replies", "order": "oldest", "show": "messages"},
        ),
        (
            "held-out",
            {"text": "a & #b=%", "reward-from": "0"},
            {"before": "1", "after": "2", "outcome": "better", "show": "tokens"},
        ),
    ],
)
def test_filters_and_what_is_open_are_in_the_address(
    visit, report_of, tmp_path, tab, typed, chosen
):
    start_run(tmp_path)
    for step in range(4):
        episodes = [answer(f"task {n}", "a & #b=%", step / 4, n) for n in range(3)]
        add_step(tmp_path, step, episodes, held_out=episodes)
    page = visit(report := report_of(tmp_path), tab)
    for name, value in typed.items():
        page.fill(f"[name={name}]", value)
    for name, value in chosen.items():
        page.select_option(f"[name={name}]", value)
    page.locator(".picker tbody tr").nth(1).click()
    expect(page.locator(".task dd")).to_have_text("task 1")
    before = seen(page)
    assert seen(sent_on(page, visit, report)) == before
    page.reload()
    expect(page.locator(".picker .open")).to_contain_text("task 1")
    assert seen(page) == before


def test_the_zoom_and_the_other_choices_of_the_curves_are_in_the_address(visit, mixed):
    page = visit(mixed, "curves")
    page.get_by_label("a", exact=True).uncheck()
    page.get_by_label("Smoothing").fill("0.5")
    page.get_by_label("Find a metric").fill("reward/mean")
    zoom(plot := drawn(page, "Training reward"))
    page.mouse.move(0, 0)
    expect(plot.locator(".hoverlayer")).to_be_empty()  # the other page has no pointer over it
    other = sent_on(page, visit, mixed)
    same = drawn(other, "Training reward")
    assert (steps_shown(same), list(lines(same))) == (steps_shown(plot), ["&lt;i&gt;b"])
    assert seen(other) == seen(page)


def test_the_search_for_a_key_is_in_the_address(visit, mixed):
    page = visit(mixed, "config")
    page.get_by_label("Find a key").fill("lr")
    other = sent_on(page, visit, mixed)
    expect(other.locator(".config td:first-child")).to_have_text(["trainer.lr"])


def test_an_address_that_the_page_cannot_follow_is_explained_and_kept(visit, mixed):
    page = visit(mixed, "nonsense?from=x&to=1&smoothing=9&seeds=__proto__")
    drawn(page, "Training reward")
    explanations = {
        "episodes?run=<u>gone&order=constructor&in=x": "The run <u>gone is not on this page",
        "episodes?step=7&group=0": "Group 0 of step 7 is not in this list",
        "held-out?after=1": "For it, use agentic_rl report --step 1.",
        "held-out?task=99": "does not have task 99",
        f"timeline?run={MARKED_NAME}&step=3": "No step of this run has a timeline",
    }
    for address, explanation in explanations.items():
        asked = page.evaluate(
            "address => (location.hash = address, location.hash.slice(1))", address
        )
        expect(page.locator("main > div:visible")).to_contain_text(explanation)
        assert address_of(page) == asked


def test_views_outlive_the_reloads_of_a_live_run(visit, tmp_path, monkeypatch, warnings):
    """The last step makes the page's sample drop step 2's episodes and its evaluation."""
    monkeypatch.setattr(live_report, "_LEAST_REST_S", 0)
    monkeypatch.setattr(live_report, "_MOST_REST_S", 0)
    report = start_run(tmp_path) / "report.html"

    def train(steps):
        for step in steps:
            episodes = [answer("q", f"reply {step}", 1.0)]
            add_step(tmp_path, step, episodes, held_out=episodes * (step <= 6 or step == 201))
        live.step_done(step, {})
        while not warnings and not (report.exists() and runs_in(report)[0]["steps"] == step):
            time.sleep(0.05)

    with live_report.LiveReport(tmp_path) as live:
        train(range(1, 201))
        page = visit(report, "held-out?after=2")
        page.get_by_role("link", name="Curves").click()
        zoom(plot := drawn(page, "Training reward"))
        zoomed = steps_shown(plot)
        page.get_by_role("link", name="Episodes").click()
        page.fill("[name=step-to]", "3")
        page.locator(".picker:visible").press("ArrowDown")
        train([201])
        page.reload()

    detail = page.locator(".detail:visible")
    expect(detail.locator(".card .reply")).to_have_text("reply 2")
    expect(detail).to_contain_text("It is kept from before the reload")
    expect(page.locator("[name=step-to]")).to_have_value("3")
    page.get_by_role("link", name="Before and after").click()
    expect(detail.locator("[data-role=assistant] .text")).to_have_text(["reply 1", "reply 2"])
    page.get_by_role("link", name="Curves").click()
    plot = drawn(page, "Training reward")
    assert (steps_shown(plot), len(lines(plot)[tmp_path.name])) == (zoomed, 201)
