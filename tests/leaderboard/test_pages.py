"""The site in a browser."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import made_up
import pytest

from cfbench.core.text import Span
from cfbench.leaderboard.contents import make_groups
from cfbench.leaderboard.site import write_site
from cfbench.leaderboard.suites import REVIEWED_SUITES, load_suite
from cfbench.results.files import joined, read_results
from cfbench.results.schema import About, Fitness, Step, Submission

BOARD = Path(__file__).parents[2] / "leaderboard/results"
MARKUP = '</script><img src=x onerror="alert(1)">'
REPOSITORY = "https://example.org/lab/cfbench"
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
    write_site(make_groups(results), {}, folder := tmp_path_factory.mktemp("site"), REPOSITORY)
    return folder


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


@pytest.fixture
def show(page, site, request):
    """Open the first page of another site."""

    def opened(results):
        write_site(make_groups(results), {}, folder := site / request.node.originalname, REPOSITORY)
        page.goto((folder / "index.html").as_uri())

    return opened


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


def test_a_link_gives_the_same_order_after_any_sorts(page):
    follow(page, page.locator(".tiles a").first)
    for name in ("method", "tokens", "tokens", "flip %"):  # all methods tie in the last
        page.locator("section:visible").get_by_role("button", name=name).click()
    seen = methods(page)
    reopen(page)
    assert methods(page) == seen == list(FLIPS)


def test_an_empty_filter_result_says_so(page):
    assert not page.get_by_text("No method here matches").is_visible()
    page.get_by_label("Filter methods").fill("nothing")
    assert page.get_by_text("No method here matches").is_visible() and not methods(page)


def test_the_finding_leads_to_a_comparison_of_any_two(page):
    assert f"best leads. It is significantly better than middle, {MARKUP} and random." in page.inner_text(".finding")
    follow(page, page.get_by_role("link", name="Compare any two"))
    assert page.inner_text("#verdict") == "best is significantly better than middle."
    page.get_by_label("The first method").select_option("random")
    reopen(page)
    assert page.inner_text("#verdict") == "random is significantly worse than middle."
    assert page.locator("#runs td").all_inner_texts() == ["task, model", "40.0", "20.0", "middle", "mask %", "12"]


def test_the_guides_are_linked_and_the_entry_pages_function_works(page, cli):
    follow(page, page.get_by_role("link", name="strategy"))
    assert page.locator(":target").inner_text() == "The strategies"
    follow(page, page.get_by_role("link", name="Enter"))
    assert page.get_by_role("link", name="the repository").get_attribute("href") == REPOSITORY
    Path("mine.py").write_text(page.locator("pre", has_text="@method").inner_text())
    cli("validate mine.py")


def test_a_chart_labels_every_dot_and_clips_no_text(page, tmp_path):
    results = [made_up.result(f"a-long-method-{i}", [10 + 10 * (i > 19)] * 12) for i in range(24)]
    for i, made in enumerate(results):
        made.summary.cost.forward_tokens = 12 * (100 + i if i else 900_000)
    write_site(make_groups([*results, made_up.result("random", [40] * 12)]), {}, tmp_path / "crowded")
    crowded = page.context.browser.new_page()
    crowded.goto(next((tmp_path / "crowded/tasks").iterdir()).as_uri())
    chart = crowded.get_by_role("img", name="Score against cost")
    assert chart.locator("circle").count() == chart.locator(".label").count() == 24
    boxes = chart.locator("text").evaluate_all("all => all.map(one => one.getBBox()).map(b => [b.x, b.x + b.width])")
    assert all(left >= 0 and right <= 440 for left, right in boxes)
    assert crowded.locator(".key li").all_inner_texts()[:2] == ["a-long-method-0", "a-long-method-1"]
    crowded.close()


def test_a_charts_labels_show_a_budget_and_keep_off_the_baselines(page, tmp_path):
    names = ["contextcite:samples=256", "lime:samples=5000,removal=erase"]
    results = [made_up.result(name, [40] * 12) for name in [*names, "random"]]
    for made, tokens in zip(results, (1200, 120_000, 0), strict=True):
        made.summary.cost.forward_tokens = tokens
    write_site(make_groups(results), {}, tmp_path / "level")
    level = page.context.browser.new_page()
    level.goto(next((tmp_path / "level/tasks").iterdir()).as_uri())
    chart = level.get_by_role("img", name="Score against cost")
    assert sorted(chart.locator(".label").all_text_contents()) == [names[0], "lime:samples=5000,remov…"]
    line = chart.locator(".baseline").evaluate("one => one.getBBox().y")
    spans = chart.locator(".label").evaluate_all("all => all.map(one => one.getBBox()).map(b => [b.y, b.y + b.height])")
    assert not any(top < line < bottom for top, bottom in spans)
    level.close()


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


@pytest.mark.parametrize("failed", ["not shown to steer", "no method is significantly better than lexicon"])
def test_a_failed_check_is_marked_wherever_its_ranking_counts(page, show, failed):
    flips = {"best": 10, "lexicon": 10 if "lexicon" in failed else 20, "random": 40}
    results = [made_up.result(name, [flip] * 12) for name, flip in flips.items()]
    results[1].summary.about = About(blind=True)
    if "steer" in failed:
        fitness = Fitness(examples=12, toward_foil=10, toward_target=10, p_value=1, out_of_distribution=None)
        results[0].summary.results["erase"].fitness = fitness
    show(results)
    for link in (None, "Head to head", failed):
        if link:
            follow(page, page.get_by_role("link", name=link))
        assert failed in page.locator(".caution:visible").first.inner_text()
    follow(page, page.get_by_role("link", name="best"))
    assert failed in page.get_by_text("check failed").get_attribute("title")


def test_pages_of_the_same_run_name_their_suites(page, show):
    results = [made_up.result(name, [flip] * 12) for name, flip in [("best", 10), ("random", 40)] * 2]
    for made, suite in zip(results, ["seven", "seven", "submission", "submission"], strict=True):
        made.summary.submission = Submission(suite=suite, version=1, tuned_on="nothing")
    show(results)
    for suite in ("seven", "submission"):
        page.locator(".switch span", has_text=suite).click()
        follow(page, page.locator(".tiles li:visible a"))
        assert f"{suite} suite" in page.title() and page.inner_text("h1") == f"task {suite} suite"
        page.go_back()


def test_the_visitors_choice_shows_one_suite_with_its_finding(page, show):
    results = []
    for suite, names in {"main": ("stepwise-lrp", "other"), "rag": ("other", "stepwise-lrp"), "seven": "ab"}.items():
        for name, flip in zip([*names, "random"], (10, 20, 40), strict=True):
            results.append(made_up.result(name, [flip] * 12))
            results[-1].summary.submission = Submission(suite=suite, version=1, tuned_on="nothing")
    show(results)
    finding = page.locator(".finding:visible")
    assert finding.inner_text().startswith("In the main suite, stepwise-lrp, cfbench's own method, leads.")
    page.get_by_role("group", name="What do you explain?").get_by_text("A language model's answers").click()
    reopen(page)
    assert finding.inner_text().startswith("In the rag suite, other leads.") and methods(page)[0] == "other"
    follow(page, page.locator(".tiles li:visible a"))
    follow(page, page.get_by_role("link", name="Tasks"))
    assert "rag suite" in finding.inner_text()
    page.get_by_role("group", name="Other suites").get_by_text("seven").click()
    assert methods(page) == ["a", "b", "random"]
    assert f"url = {{{REPOSITORY}}}," in page.locator("pre", has_text="@software").inner_text()


def test_the_ceiling_heads_the_table_and_each_budget_leads_to_its_best_method(page, show):
    entries = {"costly": (3, 50, "It uses LRP."), "cheap": (2, 2), "random": (1, 0)}
    results = [made_up.with_cost(name, [drop] * 12, *rest) for name, (drop, *rest) in entries.items()]
    made_up.add_oracle(results[-1], [5] * 12)
    show(results)
    assert methods(page) == ["oracle ceiling", "costly §", "cheap", "random"]
    budgets = page.locator("table", has_text="any, without LRP")
    assert budgets.get_by_role("link").all_inner_texts() == ["cheap", "cheap", "costly", "cheap"]
    follow(page, budgets.get_by_role("link", name="costly"))
    assert page.inner_text("h1") == "costly"
    page.go_back()
    follow(page, page.get_by_role("link", name="oracle"))
    assert "oracle" in page.inner_text("main")


def test_a_methods_page_compares_that_method(page):
    for method, verdict in (("random", "worse than best"), ("best", "better than middle")):
        follow(page, page.get_by_role("link", name=method, exact=True))
        follow(page, page.get_by_role("link", name="Head to head"))
        assert page.inner_text("#verdict") == f"{method} is significantly {verdict}."
        follow(page, page.get_by_role("link", name="cfbench", exact=True))


def test_options_that_differ_are_shown_with_their_runs(page, show):
    results = [
        made_up.result(name, [10] * 12, name=model, weights=model) for name in ("mine", "random") for model in "ab"
    ]
    for made, donor in zip(results, "xy", strict=False):
        made.summary.method_identity["options"] = {"donor": donor}
    show(results)
    follow(page, page.get_by_role("link", name="mine"))
    shown = page.locator("dd div").all_inner_texts()
    assert shown == ["donor=x on task, a (your runs)", "donor=y on task, b (your runs)"]


def test_the_entry_page_leads_to_a_suite_that_takes_entries(page):
    follow(page, page.get_by_role("link", name="Enter"))
    assert page.get_by_role("link", name="The guide").get_attribute("href").startswith(f"{REPOSITORY}/blob/")
    (suite,) = set(re.findall(r"--suite (?!all)(\w+)", page.inner_text("main")))
    assert not any(pin.outdated for pin in load_suite(suite).pins.values())
    assert sorted(page.locator("dt").all_inner_texts()) == sorted(REVIEWED_SUITES)


def test_a_citation_has_its_title_link_and_bibtex(page, show):
    results = [made_up.result(name, [10] * 12) for name in ("ig", "random")]
    results[0].summary.about = About(citation="Sundararajan, Taly and Yan 2017")
    show(results)
    follow(page, page.get_by_role("link", name="ig", exact=True))
    title = "Axiomatic Attribution for Deep Networks"
    assert page.get_by_role("link", name=title).get_attribute("href") == "https://arxiv.org/abs/1703.01365"
    assert title in page.locator("pre", has_text="@inproceedings").inner_text()


def test_the_boards_explorer_opens_with_its_leaders_and_has_a_question(page, show):
    show(read_results([BOARD / "examples"]))
    assert page.get_by_text("their results hold no text").is_visible()
    follow(page, page.locator(".tiles li", has_text="distilbert").get_by_role("link", name="See the edits"))
    assert {"stepwise-lrp", "lexicon"} <= {one.split()[0] for one in page.locator(".card h4").all_inner_texts()}
    card = page.locator(".card").first
    before = float(re.search(r"margin of ([\d.]+\d)", page.inner_text("#prediction"))[1])
    after = [float(one.split()[-1]) for one in card.locator(".step > :first-child").all_inner_texts()]
    drop = float(re.search(r"drop (\S+),", card.locator("h4").inner_text())[1])
    assert drop == pytest.approx(before - sum(after) / len(after), abs=0.11)  # all three are rounded
    follow(page, page.get_by_role("link", name="demo_qa"))
    assert re.fullmatch(r"question: .+\?", page.inner_text("#fixed")) and page.locator(".card ins").count()
    figures = page.locator(".card").first.locator(".step > :first-child").all_inner_texts()
    assert [re.fullmatch(r"(\d) units?\n\d[\d.e-]*", one)[1] for one in figures] == ["1", "3", "5"]  # drop counts all


def test_a_wide_table_scrolls_under_its_methods_and_shows_that_it_does(page, show):
    show(
        [
            made_up.result(name, [10] * 12, name=f"model{i}", weights=str(i))
            for name in ("best", "random")
            for i in range(7)
        ]
    )
    region, cost = page.get_by_role("region"), page.get_by_role("button", name="tokens")
    assert cost.bounding_box()["x"] > 375
    at_start = region.screenshot()
    region.evaluate("one => one.style.background = 'none'")
    assert region.screenshot() != at_start  # the shadow at its right edge
    region.evaluate("one => one.scrollLeft = one.scrollWidth")
    assert all(0 <= one.bounding_box()["x"] < 375 for one in (cost, page.get_by_role("link", name="best")))


def test_a_long_name_is_shown_whole_and_leaves_room_for_its_rank(page, show):
    name = "tracllm:permutations=20,and_a_much_longer_option=1"
    show([made_up.result(one, [10] * 12) for one in (name, "random")])
    cell = page.get_by_role("rowheader", name=name)
    assert cell.evaluate("one => one.scrollWidth <= one.clientWidth")
    rank = page.get_by_role("button", name="rank").bounding_box()
    assert rank["x"] + rank["width"] < 375


def luminance(colour):
    """As the Web Content Accessibility Guidelines define it."""
    parts = [float(part) / 255 for part in re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups()]
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("kind", ["", "foil"])
def test_the_hottest_word_is_readable_in_dark_mode(page, kind):
    page.emulate_media(color_scheme="dark")
    follow(page, page.get_by_role("link", name="See the edits"))
    colours = (
        "(one, kind) => (one.className = kind, ['color', 'backgroundColor'].map(key => getComputedStyle(one)[key]))"
    )
    text, ground = map(luminance, page.locator(".text span").first.evaluate(colours, kind))
    assert (text + 0.05) / (ground + 0.05) >= 4.5


def test_the_markdown_is_saved_as_utf8_from_a_server_that_names_no_encoding(browser, site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = browser.new_page()
        served.goto(f"http://127.0.0.1:{server.server_port}/")
        with served.expect_download() as download:
            served.get_by_role("link", name="Markdown").click()
        assert "such as 1–3" in download.value.path().read_text("utf-8")
        served.close()
        server.shutdown()


def test_markup_in_a_name_and_a_citation_stays_text(page):
    follow(page, page.get_by_role("link", name="onerror"))
    assert page.locator("h1").inner_text() == page.locator("dd").first.inner_text() == MARKUP
