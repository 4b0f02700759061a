import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.reports import start_run

pytestmark = pytest.mark.slow


def test_an_embodied_runs_videos(visit, report_of, tmp_path):
    run = start_run(tmp_path / "robot")
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    (run / "eval").mkdir(exist_ok=True)
    (run / "eval/step_000003.jsonl").touch()
    first.save(run / "eval/step_000003.webp", append_images=[second])
    page = visit(report_of(run), "videos")
    expect(page.get_by_alt_text("The episode at step 3")).to_have_js_property("naturalWidth", 8)


def test_on_a_phone_every_tab_fits_and_a_setting_has_the_whole_width(visit, seeds):
    page = visit(seeds, "config")
    page.set_viewport_size({"width": 375, "height": 700})
    values = page.locator(".config tr", has_text="trainer.lr").locator("td:has(.run)")
    expect(values.last).to_have_text("…lr1e-5_seed0…1e-5")
    expect(values.last.locator(".run")).to_be_visible()
    boxes = [value.bounding_box() for value in values.all()]
    assert len(boxes) == 4
    assert all(300 < box["width"] < box["x"] + box["width"] < 375 for box in boxes)
    for link in page.locator("nav a").all():
        link.click()
        expect(link).to_have_class("current")
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_scroll_position_belongs_to_its_tab_and_its_group(visit, evaluated):
    def open_tab(name):
        (link := page.get_by_role("link", name=name)).click()
        expect(link).to_have_class("current")
        return page.evaluate("scrollY")

    page = visit(evaluated, "curves")
    page.set_viewport_size({"width": 1000, "height": 400})
    page.evaluate("scrollTo(0, 500)")
    assert open_tab("Episodes") == 0
    page.evaluate("scrollTo(0, 300)")
    assert (open_tab("Curves"), open_tab("Episodes")) == (500, 300)
    page.get_by_role("cell", name="riddle").click()
    expect(page.locator(".detail h2")).to_have_text("Step 3, group 1")
    assert page.locator(".detail h2").bounding_box()["y"] > 45  # below the tabs
