"""The site in a browser."""

import shutil

import made_up
import pytest
from playwright.sync_api import Error, sync_playwright

from cfbench.core.text import Span
from cfbench.leaderboard.contents import make_groups
from cfbench.leaderboard.site import write_site
from cfbench.results.files import joined
from cfbench.results.schema import About, Step

MARKUP = '</script><img src=x onerror="alert(1)">'
FLIPS = {"best": (10, 40), "middle": (20, 10), MARKUP: (30, 20), "random": (40, 30)}  # under erase and mask


def result(method, flip, strategy):
    made = made_up.result(method, [flip] * 12, strategy)
    made.summary.about = About(citation=MARKUP)
    made.summary.cost.forward_tokens = 12 * len(method)
    for record in made.records:
        record.fields = {"text": f"good {record.id} {MARKUP}"}
        record.units, record.scores = [Span("text", 0, 4)], [1.0]
        edited = {"text": record.fields["text"].replace("good", strategy)}
        record.strategies[strategy].steps = [Step(percent=flip, selected=[0], fields=edited, margin=-1)]
    return made


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    results = [
        joined(result(name, mask, "mask"), result(name, erase, "erase")) for name, (erase, mask) in FLIPS.items()
    ]
    write_site(make_groups(results), {}, folder := tmp_path_factory.mktemp("site"))
    return folder


@pytest.fixture(scope="module")
def browser():
    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        try:
            yield playwright.chromium.launch(executable_path=installed)
        except Error as error:
            if "Executable doesn't exist" not in str(error):
                raise
            pytest.skip("needs Chromium")


@pytest.fixture
def page(browser, site):
    """On a phone. Any error, dialog or outside request fails the test."""
    page, faults = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(site.as_uri()) or faults.append(request.url))
    page.goto((site / "index.html").as_uri())
    yield page
    assert not faults and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.close()


def follow(page, link):
    with page.expect_navigation():
        link.click()


def reopen(page):
    """As someone does who was sent the link."""
    address = page.evaluate("location.href")
    page.goto("about:blank")
    page.goto(address)


def methods(page):
    return page.locator("[data-sortable] tbody tr:visible th").all_inner_texts()


def test_sorting_by_keyboard_and_filtering_are_kept_in_the_link(page):
    assert methods(page) == list(FLIPS)
    page.get_by_role("button", name="tokens").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert (methods(page)[0], methods(page)[-1]) == (MARKUP, "best")
    page.get_by_label("Filter methods").fill("BEST, middle")
    reopen(page)
    assert methods(page) == ["middle", "best"]


def test_the_strategy_switches_and_stays(page):
    follow(page, page.locator(".tiles a").first)
    assert methods(page) == list(FLIPS)
    page.locator(".switch span", has_text="mask").click()
    reopen(page)
    assert methods(page) == ["middle", MARKUP, "random", "best"] and page.locator("figure:visible").count() == 2


def test_an_example_opens_with_its_edits_as_diffs(page):
    follow(page, page.get_by_role("link", name="See the edits"))
    page.get_by_label("Next example").click()
    page.locator(".switch span", has_text="mask").click()
    page.locator(".switch span", has_text="middle").click()
    reopen(page)
    card = page.locator(".card").first
    assert page.locator(".card").count() == 3 and card.locator("h4").inner_text() == "best flipped at 40%"
    assert card.locator(".text").first.inner_text() == f"good 1 {MARKUP}"
    assert (card.locator("del").inner_text(), card.locator("ins").inner_text()) == ("good", "mask")


def test_markup_in_a_name_and_a_citation_stays_text(page):
    follow(page, page.get_by_role("link", name="onerror"))
    assert page.locator("h1").inner_text() == page.locator("dd").first.inner_text() == MARKUP
