"""One browser and a few reports for all. Any request or error fails the test in which it comes."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from agentic_rl.report.html import write_report
from tests.report.page.runs import MARKED_NAME, evaluated_run, gradient_run, remote_run, seed_run
from tests.support.reports import start_run

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")  # no longer, as its event loop would be in other tests' way
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # Chromium looks up its maker's hosts at every start.
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture(scope="package")
def report_of(tmp_path_factory):
    def report_of(*runs):
        write_report(runs, file := tmp_path_factory.mktemp("page") / "report.html")
        return file

    return report_of


@pytest.fixture(scope="package")
def mixed(report_of, tmp_path_factory):
    """A run with tokens, one of a remote model, and one that has just begun."""
    folder = tmp_path_factory.mktemp("runs")
    runs = gradient_run(folder / "a"), remote_run(folder / MARKED_NAME), start_run(folder / "new")
    return report_of(*runs)


@pytest.fixture(scope="package")
def seeds(report_of, tmp_path_factory):
    """Three seeds of one config and a run of another, all with long names."""
    folder = tmp_path_factory.mktemp("runs")
    rewards = [[0.1, 0.2, 0.5], [0.2, 0.4, 0.6], [0.3, 0.6, 0.7, 0.8]]
    runs = [seed_run(folder, seed, own) for seed, own in enumerate(rewards)]
    return report_of(*runs, seed_run(folder, 0, [0.281, *[0.9] * 10, 1.0], lr="1e-5"))


@pytest.fixture(scope="package")
def evaluated(report_of, tmp_path_factory):
    return report_of(evaluated_run(tmp_path_factory.mktemp("runs") / "run"))


@pytest.fixture
def visit(browser):
    """Opens a report at an address. Each call has a browser tab of its own."""
    context, faults = browser.new_context(viewport={"width": 1400, "height": 900}), []
    context.on("request", lambda r: r.is_navigation_request() or faults.append(r.url))
    context.on("weberror", lambda error: faults.append(error.error.stack))
    context.on("console", lambda message: message.type != "error" or faults.append(message.text))

    def visit(report, address):
        page = context.new_page()
        page.goto(f"{report.as_uri()}#{address}")
        page.wait_for_selector("nav a.current")
        return page

    yield visit
    markup = "main :is(img:not([alt]), script, u, i:not(.dot), a[href])"
    assert not any(page.locator(markup).count() for page in context.pages)
    context.close()
    assert faults == []
