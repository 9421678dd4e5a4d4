"""The four-plot page, in a real browser."""

import psutil
import pytest
from playwright.sync_api import expect
from support import ROOT
from web.serving import assert_one_readable_column, serve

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
    expect(page.get_by_text("The seconds must be")).to_have_count(1)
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
    assert_one_readable_column(second)


def test_on_a_phone_bad_input_is_named_beside_its_box_until_it_is_mended(site, page):
    page.set_viewport_size({"width": 360, "height": 640})
    logged = len(site.log)
    occupy_every_worker(site, page)
    expect(page.get_by_text("must be")).to_have_count(0)
    expect(page.locator("progress").first).to_be_in_viewport()
    page.fill("#seed", "")
    for each in (page.get_by_text("The seed must be"), page.locator("#seed")):
        expect(each).to_be_in_viewport()
    assert "Traceback" not in site.log[logged:]


@pytest.mark.slow
def test_a_plot_whose_worker_died_can_be_tried_again(site, page):
    occupy_every_worker(site, page)
    for _ in range(2):
        psutil.Process(site.process.pid).children()[0].kill()
        expect(page.locator("#tally")).to_have_text("0 of 4 drawn, 1 failed")
        expect(page.get_by_text("died")).to_have_count(1)
        page.get_by_role("link", name="Try again").click()
        expect(page.locator("progress")).to_have_count(4)
        expect(page.get_by_text("died")).to_have_count(0)


@pytest.mark.slow
def test_the_seed_decides_the_plots_and_a_bad_one_gets_a_message(site, page):
    def plots_after(bad, good):
        page.fill("#seed", bad)
        expect(page.get_by_text("The seed must be a whole number from 0 to")).to_have_count(1)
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
        assert "Traceback" not in site.log
