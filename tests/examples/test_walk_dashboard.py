"""The random walk's dashboard, in a real browser."""

import json
import os
import re
import runpy
import signal

import pytest
from playwright.sync_api import expect
from support import ROOT, is_gone, wait_until
from web.serving import assert_one_readable_column, serve

EXAMPLE = ROOT / "examples" / "randomwalk"
COMMAND = "shiny", "run", EXAMPLE / "app.py"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("walk"), *COMMAND) as server:
        yield server


def visit(site, page):
    page.goto(site.url)
    expect(page.locator("#state")).to_have_text("Press Run to start.")


def run(page, **boxes):
    for name, value in boxes.items():
        page.fill(f"#{name}", str(value))
    page.click("#run")


def bar_position(page):
    return page.evaluate("document.querySelector('progress').position")


def start_endless_run(site, page):
    """Freezes its two workers partway, so that it can never finish, and returns their pids."""
    visit(site, page)
    page.get_by_label("wrap").check()
    run(page, grid_size=500, n_walkers=1000, workers=2)
    expect(page.locator("#state")).to_have_text(re.compile(r"^[1-9]\d* of 1,000 walkers"))
    expect(page.get_by_role("cell", name="busy")).to_have_count(2)
    pids = [int(pid) for pid in re.findall(r"pid (\d+)", page.inner_text("#worker_states"))]
    assert len(set(pids) & set(site.descendants())) == 2
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    return pids


def finish(site, page, **boxes):
    """Returns the statistics and the two pictures of a new visit's run."""
    visit(site, page)
    run(page, **boxes)
    return results(page)


def results(page):
    expect(page.locator("#state")).to_have_text("Finished.")
    page.wait_for_function("[...document.images].filter(each => each.naturalWidth).length == 2")
    expect(page.locator("#statistics tr")).to_have_count(7)
    rows = [row.split("\t") for row in page.locator("#statistics tr").all_inner_texts()]
    return dict(rows), page.evaluate("[...document.images].map(each => each.src)")


def test_a_run_shows_progress_can_be_cancelled_and_then_run_again(site, page):
    pids = start_endless_run(site, page)
    assert 0 < bar_position(page) < 1
    page.click("#cancel")
    expect(page.locator("#state")).to_have_text("Cancelled.")
    expect(page.locator("#cancel")).to_be_disabled()
    expect(page.get_by_role("cell", name="stopped")).to_have_count(2)
    wait_until(lambda: all(map(is_gone, pids)))

    page.get_by_label("8", exact=True).check()
    page.get_by_label("in turn").check()
    run(page, grid_size=30, n_walkers=9, max_steps=40, workers=0, seed=5)
    shown, _ = results(page)
    run_simulation = runpy.run_path(EXAMPLE / "walk.py")["run_simulation"]
    expected = run_simulation(30, 9, 0, 8, "wrap", 40, 5).statistics
    assert shown["Total steps"] == f"{expected.total_steps:,}"
    assert shown["Black cells"] == f"{expected.black_cells} ({expected.black_percent:.1f}%)"
    assert shown["Ran out of steps"] == str(expected.reasons["max_steps"])
    assert bar_position(page) == 1
    assert_one_readable_column(page)

    run(page, grid_size=2)
    expect(page.locator("#state")).to_have_text("The results are those of the previous run.")
    expect(page.locator("progress")).to_have_count(0)


@pytest.mark.slow
def test_a_walkers_dead_worker_gets_the_plain_sentence(site, page):
    for pid in start_endless_run(site, page):
        os.kill(pid, signal.SIGKILL)
    expect(page.locator("#state")).to_have_text("The worker that ran this task died. Try again.")


@pytest.mark.slow
def test_a_second_visitor_is_served_and_a_closed_tab_stops_its_run(site, page):
    pids = start_endless_run(site, page)
    second = page.context.new_page()
    finish(site, second, grid_size=10, workers=0, seed=1)
    expect(page.locator("#state")).to_contain_text("of 1,000 walkers")
    page.close()
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_any_number_of_workers_draws_the_same_pictures(site, page):
    none, two, other = (
        finish(site, page, grid_size=30, workers=workers, seed=seed)[1]
        for workers, seed in [(0, 3), (2, 3), (2, 4)]
    )
    assert none == two != other


@pytest.mark.slow
def test_a_few_black_cells_are_not_shown_as_none(site, page):
    shown, _ = finish(site, page, grid_size=500, n_walkers=1, max_steps=1, workers=0)
    assert shown["Black cells"] == "3 (0.0012%)"


@pytest.mark.slow
def test_a_run_sends_only_the_outputs_that_changed(site, page):
    messages = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda m: messages.append(m)))
    visit(site, page)
    page.get_by_label("wrap").check()
    run(page, grid_size=500, n_walkers=100, workers=0)
    results(page)
    values = [json.loads(message).get("values", {}) for message in messages]
    tables = [each["worker_states"] for each in values if each.get("worker_states")]
    assert [table["html"] for table in tables] == ["No workers are walking."]


def test_a_bad_number_is_named_beside_run_on_a_phone_and_the_run_goes_on(site, page):
    page.set_viewport_size({"width": 360, "height": 640})
    pids, logged = start_endless_run(site, page), len(site.log)
    for boxes, message in [
        ({"workers": 9}, "Workers must be a whole number from 0 to 8."),
        ({"n_walkers": 2.5}, "Walkers must be a whole number from 1 to 1,000."),
        ({"grid_size": ""}, "Grid size must be a whole number from 3 to 500."),
    ]:
        run(page, **boxes)
        expect(page.get_by_text(message)).to_have_count(1)
    for name in ("grid_size", "run", "problem", "state progress"):
        expect(page.locator(f"#{name}")).to_be_in_viewport()
    expect(page.locator("#state")).to_contain_text("of 1,000 walkers")
    assert not any(map(is_gone, pids))
    assert "Traceback" not in site.log[logged:]


@pytest.mark.slow
def test_ctrl_c_ends_the_dashboard_and_every_walker(tmp_path, page):
    with serve(tmp_path, *COMMAND) as site:
        start_endless_run(site, page)
        site.press_ctrl_c()
        assert "Application shutdown complete" in site.log
