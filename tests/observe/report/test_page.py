"""The report's page in real Chromium."""

import os
import shutil

import pytest
from made_up_runs import GIB, HOSTILE, Story, bad_night

from daskrig import _events as ev

pytestmark = pytest.mark.slow
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is missing")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Open a story's report, and check that it asks for nothing and complains of nothing."""
    troubles = []

    page = browser.new_page()
    path = tmp_path / "report.html"
    for event in ("console", "dialog", "pageerror"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked))

    def show(story, width=1100, scheme="light", state="closed"):
        story.report(state).write(path)
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri(), timeout=120_000)
        return page

    yield show
    page.close()
    assert troubles == []


def brightness(page, selector, style):
    colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{style}")
    return sum(map(int, colour[4:-1].split(","))) / 3


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (360, "dark")])
def test_the_page_leads_with_the_verdict_and_fits_the_screen(show, tmp_path, width, scheme):
    page = show(bad_night(tmp_path), width, scheme)
    assert page.inner_text("h1") == "21 of 24 items finished, 3 failed, besides 1 Dask task"
    for words in ("SIGSEGV", "ran out of memory", "expired at the walltime"):
        assert words in page.inner_text("header")
    assert page.locator(".lane .cause").all_inner_texts() == [
        *("crashed", "ran out of memory", "reached the walltime")
    ]
    for drawn in (
        ".lane .queue",
        ".lane .w3",
        "#memory path",
        ".histogram rect",
        ".tiles path.failed",
    ):
        assert page.locator(drawn).first.bounding_box()["width"] > 3
    assert "line 9 in boom" in page.inner_text("#failures")
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    ink, paper = brightness(page, "h1", "color"), brightness(page, "header", "backgroundColor")
    assert (ink - paper if scheme == "dark" else paper - ink) > 150


def test_the_timeline_and_the_tile_map_put_things_where_they_happened(show, tmp_path):
    page = show(bad_night(tmp_path))

    def box(selector):
        return page.locator(selector).first.evaluate(
            "e => (b => [b.x, b.y, b.width, b.height])(e.getBBox())"
        )

    assert box(".tiles path.failed") == [0, 3, 3, 1]
    assert box(".tiles path.s6") == [3, 3, 1, 1]
    left, _, width, _ = box(".lane:last-child .w3")
    assert (left, width) == pytest.approx((671 / 0.953, 282 / 0.953), abs=4)


def test_users_text_stays_text(show, tmp_path):
    page = show(bad_night(tmp_path, HOSTILE), 360, state="killed")
    assert page.locator("img, script").count() == 0
    assert "<script>alert(2)</script>{{7*7}}" in page.inner_text("#failures")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_run_with_nothing_in_it_has_a_page(tmp_path):
    assert "<h1>Running for" in Story(tmp_path).report("running").page()


def test_a_million_items_on_a_thousand_workers_make_a_small_page(show, tmp_path):
    story = Story(tmp_path, workers=1000)
    story.at(0, ev.CallStarted(1, "tiles", "f", 10**6, (1000, 1000)))
    for number in range(1000):
        story.worker(0, str(number))
    for number in range(1000):
        story.items(str(number), range(1000 * number, 1000 * number + 1000), 1, 0.5 + number / 2000)
        story.at(story.now, ev.WorkerSampled(str(number), GIB, GIB, 500))
    page = show(story)
    assert page.inner_text("h1").startswith("All 1,000,000 items finished")
    assert page.locator(".lane").count() == 1000
    assert (tmp_path / "report.html").stat().st_size < 1e6
