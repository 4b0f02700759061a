import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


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


def test_on_a_phone_the_summary_shows_its_rewards_without_scrolling(visit, seeds):
    page = visit(seeds, "curves")
    page.set_viewport_size({"width": 375, "height": 700})
    for cell in page.locator(".summary tbody tr").first.locator("td:not(:empty)").all():
        expect(cell).to_be_in_viewport(ratio=1)
    assert page.locator(".summary").evaluate("table => table.scrollWidth <= table.clientWidth")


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
