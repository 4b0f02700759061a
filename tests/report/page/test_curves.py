import pytest
from playwright.sync_api import expect

from tests.report.page.charts import address_of, drawn, lines, position, steps_shown, zoom
from tests.report.page.runs import MARKED_NAME, long_name, seed_run

pytestmark = pytest.mark.slow


def test_curves(visit, mixed):
    page = visit(mixed, "curves")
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


def test_zooming_one_chart_zooms_all_and_a_double_click_only_resets_them(visit, mixed):
    page = visit(mixed, "curves")
    first, second = drawn(page, "Training reward"), drawn(page, "Spread of rewards")
    zoom(first)
    start, end = steps_shown(second)
    assert 2 < start < end < 200
    assert steps_shown(first) == [start, end]

    page.mouse.dblclick(*position(first, round((start + end) / 2), 1))
    page.evaluate("new Promise(done => setTimeout(done, 2 * DOUBLE_CLICK_MS))")  # after any click's
    assert address_of(page) == "curves"
    assert steps_shown(second)[1] >= 202


def test_a_click_opens_the_run_whose_point_it_is_on(visit, seeds):
    page = visit(seeds, "curves?seeds=each&to=3.5&from=0.5")
    for seed, reward in enumerate([0.2, 0.4, 0.6]):
        page.mouse.click(*position(drawn(page, "Training reward"), 2, reward))
        expect(page.locator(".detail h2")).to_have_text("Step 2, group 0")
        expect(page.locator(".card .reply")).to_have_text(f"seed {seed}, lr 1e-6")
        page.go_back()


def test_the_summary_has_the_ends_of_the_lines_under_it_and_marks_a_nan(visit, seeds):
    page = visit(seeds, "curves")
    training, held_out = (page.locator(".summary tr").last.locator("td").nth(n) for n in (6, 7))
    expect(training).to_have_text("0.281 → 1 +0.719")
    expect(held_out).to_have_text("0.1 → not finite")
    page.get_by_label("Smoothing").fill("0.9")
    line = drawn(page, "Training reward").evaluate("p => p.data.at(-1).y")
    assert line[-1] < 0.95
    expect(training).to_contain_text(f"0.281 → {line[-1]:.3g} ")
    expect(page.locator(".summary th").nth(6)).to_have_text("Training reward, smoothed")


def test_seeds_have_a_mean_and_a_spread(visit, seeds):
    page = visit(seeds, "curves")
    plot = drawn(page, "Training reward")
    assert lines(plot) == {
        "Mean of 3 seeds, as …lr1e-6_seed0…": [0.2, 0.4, 0.6],
        "…lr1e-5_seed0…": [0.281, *[0.9] * 10, 1],
    }
    band = plot.evaluate("p => p.data.find(t => t.fill).y.slice(0, 6)")
    assert band == pytest.approx([0.3, 0.6, 0.7, 0.5, 0.2, 0.1])
    expect(page.locator(".summary td").nth(6)).to_have_text("0.2 ± 0.1 → 0.6 ± 0.1 +0.4")
    expect(page.locator(".summary td").nth(7)).to_have_text("0.1 ± 0 → 0.3 ± 0 +0.2")
    page.get_by_label("Seeds", exact=False).last.select_option("each")
    assert len(lines(plot)) == 4


def test_long_names_are_told_apart_and_equal_curves_all_show(visit, seeds):
    page = visit(seeds, "curves?seeds=each")
    labels = [*(f"…lr1e-6_seed{seed}…" for seed in range(3)), "…lr1e-5_seed0…"]
    expect(page.locator(".summary .run")).to_have_text(labels)
    expect(page.locator(".summary .name").first).to_have_text(long_name(0))
    expect(drawn(page, "How episodes ended").locator(".annotation")).to_have_text(labels)

    def widths(title):
        paths = drawn(page, title).locator(".js-line")
        return paths.evaluate_all("all => all.map(path => parseFloat(path.style.strokeWidth))")

    assert widths("Entropy") == [10.8, 7.8, 4.8, 1.8]  # in the order in which they are drawn
    assert widths("Training reward") == [1.8] * 4


def test_a_short_curve_does_not_hide_the_start_of_a_long_one(visit, report_of, tmp_path):
    long, short = seed_run(tmp_path, 0, [0.5] * 20), seed_run(tmp_path, 0, [0.5] * 3, lr="1e-4")
    plot = drawn(visit(report_of(long, short), "curves"), "Training reward")
    assert plot.evaluate("p => p.data.map(t => t.line.width)") == [4.8, 1.8]


def test_each_data_set_and_role_has_its_curve(visit, seeds):
    page = visit(seeds, "curves")
    expected = {
        "Data sets": ["Held-out: data_source/aime", "Held-out: easy", "Training: maths"],
        "Roles": ["Training: solver", "Held-out: solver"],
    }
    for name, titles in expected.items():
        section = page.locator("section", has=page.get_by_role("heading", name=name))
        expect(section.locator("figcaption b")).to_have_text(titles)
        assert next(iter(lines(drawn(page, titles[-1])).values())) == [0.2, 0.4, 0.6]
