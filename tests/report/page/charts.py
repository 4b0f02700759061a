"""Looking at the page's charts, and pointing at them."""

from playwright.sync_api import expect

_POSITION = """(plot, [step, value]) => {
  const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const { xaxis, yaxis } = plot._fullLayout;
  return [box.left + xaxis.l2p(step), box.top + yaxis.l2p(value)];
}"""


def drawn(page, title):
    """The chart, once it has been scrolled to."""
    figure = page.locator("figure", has=page.get_by_text(title, exact=True))
    figure.scroll_into_view_if_needed()
    expect(figure.locator(".main-svg").first).to_be_attached()
    return figure.locator(".plot")


def lines(plot):
    """Each line's values before smoothing."""
    return plot.evaluate(
        "p => Object.fromEntries(p.data.filter(t => t.customdata).map(t => [t.name, t.customdata]))"
    )


def position(plot, step, value):
    return plot.evaluate(_POSITION, [step, value])


def steps_shown(plot):
    return plot.evaluate("p => p.layout.xaxis.range")


def zoom(plot):
    box, mouse = plot.bounding_box(), plot.page.mouse
    mouse.move(box["x"] + 120, box["y"] + 80)
    mouse.down()
    mouse.move(box["x"] + 200, box["y"] + 80, steps=3)
    mouse.up()
    plot.page.wait_for_url("**from=**")


def address_of(page):
    """Playwright's own `page.url` follows a change only a moment later."""
    return page.evaluate("location.hash.slice(1)")
