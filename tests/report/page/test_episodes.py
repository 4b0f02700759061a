import pytest
from playwright.sync_api import expect

from tests.report.page.runs import MARKED_NAME, MARKUP

pytestmark = pytest.mark.slow


def test_a_groups_tokens_have_their_recorded_advantages(visit, mixed):
    page = visit(mixed, "episodes")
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


def test_filters_and_text_that_looks_like_markup(visit, mixed):
    page = visit(mixed, "episodes")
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


def test_a_row_has_the_reward_of_its_matches_and_says_so(visit, evaluated):
    page = visit(evaluated, "episodes")
    head, reward = (page.locator(f".picker {cell}").nth(2) for cell in ("th", "td"))
    expect(head).to_have_text("Mean reward")
    expect(reward).to_have_text("0.875")
    page.fill("[name=reward-to]", "0")
    expect(head).to_have_text("Mean of matches")
    expect(reward).to_have_text("0")
    expect(page.locator(".dot:not(.unmatched)")).to_have_count(1)


@pytest.mark.parametrize("show", ["tokens", "messages"])
def test_thinking_is_set_apart_and_long_text_is_folded_around_its_matches(visit, evaluated, show):
    page = visit(evaluated, f"episodes?step=3&group=1&show={show}")
    card = page.locator(".cards .card").first
    expect(card.locator(".thinking + *")).to_have_text("A cat.")
    expect(card.locator(".thinking")).to_contain_text("words words")
    expect(card).not_to_contain_text("NEEDLE")
    assert card.locator(".token").count() < 700
    card.locator(".unfold").click()
    expect(card.locator(".thinking")).to_contain_text("words NEEDLE words")

    page.fill("[name=text]", "s needle")
    assert "".join(card.locator(".thinking mark").all_text_contents()) == "s NEEDLE"
    expect(card.locator("mark").last).to_be_in_viewport()
    page.fill("[name=text]", "move 20.")
    expect(card.locator("mark").first).to_be_visible()
    expect(card).not_to_contain_text("move 21.")


def test_search_finds_what_a_card_shows_and_can_be_limited(visit, evaluated, mixed):
    def marks(text, scope="everything"):
        page.fill("[name=text]", text)
        page.select_option("[name=in]", scope)
        return "".join(page.locator("mark").all_text_contents())

    page = visit(evaluated, "episodes")
    assert marks("system") == "SYSTEM"
    assert marks("correct 0") == "correct\u00a00"
    assert marks(MARKUP) == MARKUP
    assert marks("riddle") == "riddle" * 3  # in the task, the prompt and a reply
    assert marks("riddle", "replies") == "riddle"
    expect(page.locator(".count")).to_have_text("1 episode in 1 group")
    assert (marks("a cat", "thinking"), marks("a cat", "answers")) == ("a cat", "A cat")
    assert marks("an example") == ""
    expect(page.locator(".card .notice").first).to_contain_text("in this episode's messages")
    page.get_by_label("Show").select_option("messages")
    assert (marks("an example"), marks("an example", "replies")) == ("an EXAMPLE", "")
    expect(page.locator(".count")).to_have_text("0 episodes in 0 groups")

    page = visit(mixed, "episodes?step-from=2&show=messages")
    escaped_in_its_json = '"document.title=1"><b>中文'
    assert marks(escaped_in_its_json) == escaped_in_its_json
    assert marks("tool: search") == "tool: search"


def test_arrow_keys_stay_within_the_list_even_if_it_is_empty(visit, evaluated):
    page = visit(evaluated, "episodes")
    for key, group in [("Up", 0), ("Down", 1), ("Down", 2), ("Down", 2)]:
        page.locator(".picker").press(f"Arrow{key}")
        expect(page.locator(".detail h2")).to_have_text(f"Step 3, group {group}")
    page.fill("[name=text]", "nowhere")
    page.locator(".picker").press("ArrowDown")
    expect(page.locator(".detail")).to_have_text("No episode on this page matches.")
