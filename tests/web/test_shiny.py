"""callq.web.shiny, in a real browser."""

import json
import re
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import wait_until
from web.serving import serve
from websockets.client import ClientProtocol
from websockets.uri import parse_uri


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    app = Path(__file__).parent / "apps" / "page.py"
    with serve(tmp_path_factory.mktemp("site"), "shiny", "run", app) as server:
        yield server


@pytest.fixture
def tab(site, page):
    page.goto(site.url)
    expect(page.locator("#state")).to_have_text("initial: None")
    return page


def test_a_task_is_followed_replaced_cancelled_and_stopped_with_its_tab(site, tab):
    def start(name):
        tab.fill("#what", name)
        expect(state).to_have_text(f"running: holding {name}")
        site.wait_for_file(f"{name}.started")

    state, result = tab.locator("#state"), tab.locator("#result")
    start("replaced")
    start("<b>kept")
    site.wait_for_file("replaced.ended")
    (site.folder / "<b>kept.released").touch()
    expect(result).to_have_text("released <b>kept")
    expect(state).to_have_text("success: holding <b>kept")

    start("cancelled")
    tab.click("#cancel")
    expect(state).to_contain_text("cancelled:")
    expect(result).to_be_empty()
    site.wait_for_file("cancelled.ended")

    start("closed")
    tab.close()
    site.wait_for_file("closed.ended")


@pytest.mark.parametrize("failure", ["raise", "no future"])
def test_an_error_is_wiped_while_the_next_task_runs(tab, failure):
    result = tab.locator("#result")
    tab.fill("#what", failure)
    expect(result).to_have_class(re.compile("shiny-output-error"))
    tab.fill("#what", "next")
    expect(tab.locator("#state")).to_have_text("running: holding next")
    expect(result).to_be_empty()
    expect(result).to_have_class(re.compile("recalculating"))


def test_a_failure_shows_in_the_output_and_the_visit_goes_on(tab):
    for what, shown in [
        ("raise", "private words"),
        ("crash", "The worker that ran this task died. Try again."),
        ("exit", "the task raised SystemExit(3)"),
        ("no future", "a background function must return the future from submit, not str"),
    ]:
        tab.fill("#what", what)
        expect(tab.locator("#result")).to_have_text(shown)
        expect(tab.locator("#state")).to_have_text("error: None")
    tab.fill("#what", "pid")
    expect(tab.locator("#state")).to_have_text("success: None")


def test_cancel_output_keeps_the_last_result_and_is_no_error(tab):
    state, result = tab.locator("#state"), tab.locator("#result")
    tab.fill("#what", "running")
    expect(state).to_have_text("running: holding running")
    tab.fill("#what", "keep")
    expect(state).to_have_text("initial: None")
    tab.fill("#what", "pid")
    expect(result).to_have_text(re.compile(r"^\d+$"))
    shown = result.inner_text()
    tab.fill("#what", "keep")
    expect(tab.locator("#echo")).to_have_text("keep")
    assert (state.inner_text(), result.inner_text()) == ("success: None", shown)


@pytest.mark.slow
def test_a_visitor_that_stops_reading_delays_no_other(site, tab):
    protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{site.port}/websocket/"), max_size=None)
    inputs = {"what": "chatter", ".clientdata_output_state_hidden": False}
    with socket.create_connection(("127.0.0.1", site.port), timeout=60) as stalled:
        protocol.send_request(protocol.connect())
        stalled.sendall(b"".join(protocol.data_to_send()))
        while not protocol.events_received():
            protocol.receive_data(stalled.recv(1))
        protocol.send_text(json.dumps({"method": "init", "data": inputs}).encode())
        stalled.sendall(b"".join(protocol.data_to_send()))
        # One message is more than the buffers hold, so from here on nothing more can be sent.
        wait_until(lambda: b"chatter" in stalled.recv(1 << 16, socket.MSG_PEEK))
        for name in "first", "second", "third":
            tab.fill("#what", name)
            expect(tab.locator("#state")).to_have_text(f"running: holding {name}")
            (site.folder / f"{name}.released").touch()
            expect(tab.locator("#result")).to_have_text(f"released {name}")
        site.wait_for_file("shown.12")  # more than may pile up
        while protocol.close_rcvd is None:  # the rest was dropped, so the server hangs up
            protocol.receive_data(stalled.recv(1 << 20))
    site.wait_for_file("chatter.ended")
