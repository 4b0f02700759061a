import pytest
from playwright.sync_api import expect

from agentic_rl.loop.streaming import Streaming
from tests.loop.timed_steps import run_steps
from tests.report.page.charts import address_of, drawn, position
from tests.support.reports import start_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def timed(report_of, tmp_path_factory):
    folder, streamed = tmp_path_factory.mktemp("runs"), {"streaming": Streaming(None)}
    return report_of(
        run_steps(start_run(folder / "colocated"), [2, 10, 3], handover_s=4),
        run_steps(start_run(folder / "streamed"), [2, 9, 10], group_s=3, **streamed),
        run_steps(start_run(folder / "stale"), [2, 9], staleness=1, steps=3),
        run_steps(start_run(folder / "many"), range(1, 201), group_s=0.25, steps=1, **streamed),
    )


def bars(page, lane):
    found = page.locator(f".timeline > div:text-is('{lane}') + .lane .bar")
    return found.evaluate_all("all => all.map(bar => bar.title)")


def test_a_click_on_a_time_shows_who_waited_for_whom(visit, timed):
    page = visit(timed, "curves?metric=time/step&hide=many")
    page.mouse.click(*position(drawn(page, "Step, s"), 1, 20))
    expect(page.locator(".waits")).to_have_text(
        "The trainer waited 10 s for the rollout, which is 50% of the step. "
        "The rollout waited 10 s for the trainer, which is 50% of the step. "
        "Half of the groups had finished after 3 s, and all after 10 s."
    )
    assert bars(page, "Trainer") == [
        "waits for the rollout: 10 s, from 0 s",
        "taking the devices: 4 s, from 10 s",
        "training: 4 s, from 14 s",
        "weight sync: 2 s, from 18 s",
    ]
    lane, bar = (page.locator(name).last.bounding_box() for name in (".lane", ".bar"))
    place = ((bar["x"] - lane["x"]) / lane["width"], bar["width"] / lane["width"])
    assert place == pytest.approx((0.9, 0.1), abs=0.01)
    assert address_of(page) == "timeline?run=colocated&step=1"


def test_streamed_and_stale_steps_overlap(visit, timed):
    page = visit(timed, "timeline?run=streamed&step=1")
    assert bars(page, "Trainer")[:4] == [
        "waits for the rollout: 2 s, from 0 s",
        "gradients of finished groups: 3 s, from 2 s",
        "waits for the rollout: 4 s, from 5 s",
        "gradients of finished groups: 6 s, from 9 s",
    ]
    page.get_by_label("Run").select_option("stale")
    page.locator(".picker").press("ArrowDown")
    assert bars(page, "Rollout") == ["later steps' episodes: 5 s, from 0 s"]
    expect(page.locator(".waits")).to_contain_text("for later steps, 1 finished")
    page.get_by_label("Run").select_option("many")  # whose record leaves out most of its parts
    expect(page.locator(".waits")).to_contain_text("The trainer waited 150 s for the rollout")


def test_the_open_step_and_the_filters_are_in_the_address(visit, timed):
    page = visit(timed, "timeline")
    page.get_by_label("Run").select_option("stale")
    page.get_by_label("Order").select_option("oldest")
    page.fill("[name=step-from]", "2")
    page.locator(".picker").press("ArrowDown")
    other = visit(timed, address_of(page))
    page.reload()
    for own in (page, other):
        expect(own.locator(".picker td:first-child")).to_have_text(["2", "3"])
        expect(own.locator(".detail h2")).to_have_text("Step 3")
