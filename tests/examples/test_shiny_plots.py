"""The four-plot page, in a real browser."""

import pytest
from playwright.sync_api import expect
from support import ROOT
from web.serving import serve

COMMAND = "shiny", "run", ROOT / "examples" / "shiny_plots" / "app.py"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("plots"), *COMMAND) as server:
        yield server


def finished_plots(page):
    expect(page.get_by_text("drawn by worker")).to_have_count(4)
    page.wait_for_function("[...document.images].filter(each => each.naturalWidth).length == 4")
    return page.evaluate("[...document.images].map(each => each.src)")


def occupy_every_worker(site, page):
    """Returns once the page shows four plots under way that will take ten minutes."""
    page.goto(site.url)
    page.fill("#seconds", "")
    expect(page.get_by_text("The seconds must be")).to_have_count(4)
    page.fill("#seconds", "600")
    expect(page.locator("progress[value='0.0']")).to_have_count(4)


def test_plots_overlap_and_a_second_visitor_is_served_meanwhile(site, page):
    occupy_every_worker(site, page)
    second = page.context.new_page()
    second.goto(site.url)
    expect(second.locator("#load")).to_have_text("4 running, 4 waiting")
    expect(second.get_by_text("waiting for a worker")).to_have_count(4)

    page.close()  # which frees the workers
    assert len(set(finished_plots(second))) == 4
    expect(second.locator("#load")).to_have_text("0 running, 0 waiting")


@pytest.mark.slow
def test_the_seed_decides_the_plots_and_a_bad_one_gets_a_message(site, page):
    def plots_after(bad, good):
        page.fill("#seed", bad)
        expect(page.get_by_text("The seed must be a whole number from 0 to")).to_have_count(4)
        expect(page.get_by_text("drawn by worker")).to_have_count(0)
        page.fill("#seed", good)
        return finished_plots(page)

    page.goto(site.url)
    page.fill("#seconds", "0")
    first, other, again = plots_after("", "7"), plots_after("-1", "8"), plots_after("1.5", "7.0")
    assert first == again
    assert not set(first) & set(other)


@pytest.mark.slow
def test_ctrl_c_ends_the_app_while_it_draws(tmp_path, page):
    with serve(tmp_path, *COMMAND) as site:
        occupy_every_worker(site, page)
        site.press_ctrl_c()
        assert "Application shutdown complete" in site.log
        assert "KeyboardInterrupt" not in site.log
