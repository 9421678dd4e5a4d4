"""The status page, in Chromium."""

import itertools
import os
import re
import subprocess
import sysconfig
from urllib.parse import urlsplit

import pytest
from jobs.rig import callq_server, holding_the_lock
from support import require

import callq

pytest.importorskip("aiohttp")
expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '<img src=x onerror="document.title=1">\\"</script>'
ODD_NAMES = ["x" * 1000, "two  spaces", "\u202eagainst", "עברית 12", "-it's $HOME\n", "界" * 1000]

TEXT_BOXES = """cells => cells.map(cell => {
    const range = new Range();
    range.selectNode(document.createTreeWalker(cell, NodeFilter.SHOW_TEXT).nextNode());
    return range.getBoundingClientRect().toJSON();
})"""
SHOWS_LAST_LETTER = """names => names.map(name => {
    let text = name;
    while (text.lastChild) text = text.lastChild;
    const range = new Range();
    range.setStart(text, text.length - 1);
    range.setEnd(text, text.length);
    const {x, y, width, height} = range.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === text.parentNode;
})"""


@pytest.fixture
def server(tmp_path, stack):
    expect.set_options(timeout=30_000)
    return stack.enter_context(callq_server(tmp_path, env={"CALLQ_TOKEN": "s3cret"}))


@pytest.fixture
def uri(server):
    return server.uri.replace("//", "//user:s3cret@")


def kill(queue, key, *errors):
    queue.max_attempts = len(errors)
    queue.add_job({}, key=key, priority=1)
    for error in errors:
        queue.take()
        queue.mark_reset(error=error)


def kill_many(queue, keys):
    for key in keys:
        kill(queue, key, "error")


def add_queues(connect, count):
    for number in range(count):
        connect(f"queue-{number:03}").close()


def test_it_is_live_and_shows_every_error_with_markup_as_text(page, connect, uri):
    page.goto(uri)
    expect(page.get_by_text("No queues yet")).to_be_visible()
    queue = connect(MARKUP)
    queue.add_jobs(range(2))
    kill(queue, "<b>key</b>", f"first\n{MARKUP}", ExceptionGroup("last", [OSError(MARKUP)]))
    cells = page.locator(".counts > *")
    expect(cells.nth(4)).to_have_text("1")
    *texts, oldest_wait = cells.all_text_contents()
    assert texts == [MARKUP, "2", "0", "0", "1", "0"] and oldest_wait.endswith(" s")
    page.get_by_role("link", name="1").click()
    expect(page.locator(".error")).to_have_text(f"ExceptionGroup: last: OSError: {MARKUP}")
    page.get_by_text("<b>key</b>").click()
    expect(page.locator(".failures pre").last).to_have_text(f"first\n{MARKUP}")
    times = [each.time for each in reversed(queue.inspect("<b>key</b>").failures)]
    shown = page.evaluate("times => times.map(t => new Date(t * 1000).toLocaleString())", times)
    assert page.locator(".failures h3").all_text_contents() == shown
    assert (page.locator("img").count(), page.title()) == (0, "callq job queues")


def test_200_queues_and_odd_names_read_well_on_a_phone(page, connect, uri):
    add_queues(connect, 200)
    for name in ODD_NAMES:
        kill(connect(name), name, name)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(uri)
    expect(page.locator(".counts")).to_have_count(206)
    rows = page.locator(".counts").evaluate_all(
        """rows => rows.map(row => ({
            height: row.offsetHeight,
            name: row.cells[0].offsetWidth,
            columns: [...row.querySelectorAll("td")].map(td => td.getBoundingClientRect().x).join(),
        }))"""
    )
    assert max(row["height"] for row in rows) < 90 and min(row["name"] for row in rows) > 340
    assert len({row["columns"] for row in rows}) == 1
    assert "\u202e" not in page.locator("table").inner_text()

    page.get_by_label("With dead jobs").check()
    expect(page.locator(".counts:visible")).to_have_count(6)
    for link in page.get_by_role("link").all():
        link.click()
    expect(page.locator("summary")).to_have_count(6)
    for summary in page.locator("summary").all():
        summary.click()
    expect(page.locator(".failures pre")).to_have_count(6)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_label("With dead jobs").uncheck()
    page.get_by_text("queue-150").scroll_into_view_if_needed()
    expect(page.locator("thead")).to_be_in_viewport(ratio=1)
    page.get_by_label("Filter by name").fill(" QUEUE-19")
    expect(page.locator(".counts:visible")).to_have_count(10)


def test_a_refresh_leaves_the_readers_selection_focus_and_open_entry(page, queue, uri):
    kill(queue, "read", "the error being read")
    page.goto(f"{uri}/#dead={queue.name}")
    page.get_by_text("read", exact=True).click()
    page.locator(".failures pre").select_text()
    page.locator("summary").focus()
    for number in range(25):
        kill(queue, f"new-{number}", "newer")
    expect(page.locator("summary .id")).to_have_text(
        [f"new-{24 - n}" for n in range(25)] + ["read"]
    )
    queue.discard("read")
    expect(page.locator("details[open] .unlisted")).to_be_visible()
    assert page.evaluate("getSelection().toString()").strip() == "the error being read"
    expect(page.locator("details[open] summary")).to_be_focused()


def test_rows_stay_where_they_are_while_more_jobs_die(page, queue, uri):
    kill_many(queue, range(130))
    page.goto(f"{uri}/#dead={queue.name}")
    ids = page.locator("summary .id")
    for shown in (20, 40, 60, 80):
        expect(ids).to_have_count(shown)
        page.get_by_text("Show older").click()
    page.get_by_text("35", exact=True).click()
    opened = page.locator("details[open]")
    expect(opened.locator("pre")).to_have_text("error")
    place = opened.bounding_box()["y"]
    kill_many(queue, range(130, 170))
    expect(ids).to_have_text([str(n) for n in range(169, 29, -1)])
    expect(opened.locator(".unlisted")).to_be_hidden()
    assert opened.bounding_box()["y"] == pytest.approx(place, abs=2)
    page.get_by_text("Show older").dblclick()
    expect(ids).to_have_text([str(n) for n in range(169, -1, -1)])
    expect(page.get_by_text("Show older")).to_be_hidden()


@pytest.mark.slow
def test_a_flood_of_deaths_leaves_the_rows_and_marks_them(page, queue, uri, tmp_path):
    kill(queue, "first", "error")
    page.goto(f"{uri}/#dead={queue.name}")
    expect(page.locator("summary .id")).to_have_text(["first"])
    with callq.JobQueue(queue.name, tmp_path / "served.db") as direct:
        kill_many(direct, range(1100))
    expect(page.get_by_text("too many have died")).to_be_visible()
    expect(page.locator("summary .id").last).to_have_text("first")
    page.get_by_text("Show the newest").click()
    expect(page.locator("summary .id")).to_have_text([str(n) for n in range(1099, 1079, -1)])


def test_what_was_opened_in_an_outage_appears_after_it(page, connect, server, uri):
    kill(connect("a"), "key", "the cause")
    kill(connect("b"), "other", "error")
    page.goto(f"{uri}/#dead=a")
    expect(page.locator("summary")).to_have_count(1)
    server.kill()
    with page.expect_event("requestfailed", lambda request: "failures" in request.url):
        page.locator("summary").click()
    with page.expect_event("requestfailed", lambda request: "queue=b" in request.url):
        page.get_by_role("link").last.click()
    server.start()
    expect(page.locator(".failures pre")).to_have_text("the cause")
    expect(page.locator("summary .id")).to_have_text(["key", "other"])


@pytest.mark.parametrize("stem", ["tenant-" * 12, "x" * 999, "界" * 200, "עברית" * 40], ids=len)
def test_long_names_that_differ_at_the_end_show_it_on_a_phone(page, connect, uri, stem):
    for end in "123":
        kill(connect(stem + end), stem + end, "error")
    page.set_viewport_size({"width": 320, "height": 4000})
    page.goto(uri)
    expect(page.get_by_role("link")).to_have_count(3)
    for link in page.get_by_role("link").all():
        link.click()
    expect(page.locator(".name")).to_have_text([stem + end for end in "112233"])
    assert page.locator(".name").evaluate_all(SHOWS_LAST_LETTER) == [True] * 6


def test_a_click_shows_all_of_a_long_name(page, connect, uri):
    connect("x" * 1000)
    page.goto(uri)
    name = page.locator(".name")
    assert name.bounding_box()["height"] < 50
    name.click()
    assert name.bounding_box()["height"] > 200


def test_the_filter_shows_its_results_from_the_top(page, connect, uri):
    add_queues(connect, 200)
    page.goto(uri)
    page.get_by_text("queue-199").scroll_into_view_if_needed()
    page.get_by_label("Filter by name").press_sequentially("queue-1")
    expect(page.locator(".counts:visible")).to_have_count(100)
    headings, first = (page.locator(x).first.bounding_box() for x in ("thead", ".counts:visible"))
    assert first["y"] == pytest.approx(headings["y"] + headings["height"], abs=1)


def test_the_filter_ignores_case_and_how_accents_are_encoded(page, connect, uri):
    typed = {
        "caf\u00e9": "CAFE\u0301",
        "Re\u0301sume\u0301": "r\u00e9s",
        "Straße": "STRASSE",
        "οδοστρωτήρας": "ΟΔΟΣ",
        "İzmir": "izmir",
    }
    for name in typed:
        connect(name)
    page.goto(uri)
    for name, text in typed.items():
        page.get_by_label("Filter by name").fill(text)
        expect(page.locator(".name:visible")).to_have_text([name])


def test_figures_are_current_though_selected_or_gone_from_the_store(
    page, queue, server, uri, tmp_path
):
    kill(queue, "key", "error")
    queue.add_jobs(range(12))
    page.goto(uri)
    cells = page.locator(".counts td")
    expect(cells.first).to_have_text("12")
    cells.first.select_text()
    queue.add_job("one more")
    expect(cells.first).to_have_text("13")

    page.get_by_role("link").click()
    page.locator("summary").click()
    expect(page.locator(".failures pre")).to_have_text("error")
    server.kill()
    for file in tmp_path.glob("served.db*"):
        file.unlink()
    server.start()
    expect(cells).to_have_text(["0"] * 5 + [""])
    expect(page.get_by_text("No longer in this store.")).to_be_visible()
    expect(page.get_by_text("No longer in this list.")).to_be_visible()


def test_headings_and_counts_stay_apart_at_any_width_and_size_of_text(page, uri):
    counts = dict.fromkeys(["waiting", "delayed", "held", "dead", "done"], 888_888)
    status = {"store": "s", "queues": [{"name": "renders", "oldest_wait": 7000, **counts}]}
    page.route("**/status?", lambda route: route.fulfill(json=status))
    page.goto(uri)
    expect(page.get_by_role("link")).to_be_visible()
    for size, width in itertools.product([16, 20, 24, 32], [320, 360, 390, 600, 768, 1200]):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate(f"document.documentElement.style.fontSize = '{size}px'")
        boxes = page.locator("th:visible, td:visible").evaluate_all(TEXT_BOXES)
        assert min(box["height"] for box in boxes) > size * 0.8
        for a, b in itertools.combinations(boxes, 2):
            gap = max(b["left"] - a["right"], a["left"] - b["right"])
            assert gap >= 1 or b["top"] >= a["bottom"], (size, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_only_counts_are_fetched_until_more_is_asked_for(page, queue, uri):
    for number in range(5):
        kill(queue, number, "long " * 1500)
    fetched = []
    page.on("response", lambda response: fetched.append(response))
    page.goto(uri)
    with page.expect_response("**/status?") as refresh:
        expect(page.get_by_role("link")).to_have_text("5")
    assert len(refresh.value.body()) < 500
    assert not [response for response in fetched if "/status/" in response.url]


def test_the_outage_notice_stays_in_view_and_says_what_is_away_and_since_when(
    page, connect, server, uri, tmp_path
):
    add_queues(connect, 60)
    page.goto(uri)
    page.get_by_text("queue-059").scroll_into_view_if_needed()
    notice, since = page.get_by_role("alert"), r" has been unreachable since .*\d:\d\d:\d\d"
    with holding_the_lock(tmp_path / "served.db") as holder:
        expect(notice).to_have_text(re.compile(f"^The store .*served.db{since}.* {holder.pid} "))
    expect(notice).to_be_hidden()

    page.route("**/status?", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(notice).to_contain_text("(the reply was HTTP 502)")
    assert "Gateway" not in (began := notice.inner_text())
    server.kill()
    page.unroute("**/status?")
    expect(notice).not_to_contain_text("502")
    expect(notice).to_have_text(re.compile(f"^The callq server at 127.0.0.1:{server.port}{since}"))
    assert notice.inner_text() == began.replace(" (the reply was HTTP 502)", "")
    expect(notice).to_be_in_viewport(ratio=1)


def test_a_refused_token_brings_no_prompt_and_no_more_requests(page, server, uri):
    page.clock.install()
    page.goto(uri)
    expect(page.get_by_text("No queues yet")).to_be_visible()
    refusals = []
    page.on("response", lambda response: response.status == 401 and refusals.append(response))
    server.kill()
    server.env["CALLQ_TOKEN"] = "changed"
    server.start()
    expect(page.get_by_role("button", name="Sign in again")).to_be_visible()
    page.clock.run_for(5000)
    page.evaluate("fetch(location.origin, {credentials: 'omit'})")  # Any refresh is ahead of this.
    assert [urlsplit(response.url).path for response in refusals] == ["/status", "/"]
    assert "www-authenticate" not in refusals[0].headers


@pytest.mark.parametrize("name", ["-it's $HOME", "a\u202e'b\\\n"])
def test_its_commands_work_as_shown(page, queue, uri, name):
    def run(command):
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        env = os.environ | {"CALLQ_TOKEN": "s3cret", "PATH": path}
        return subprocess.check_output([require("bash"), "-c", command], env=env, text=True)

    kill(queue, "key", "error")
    page.goto(uri)
    page.get_by_role("link").click()
    assert run(page.locator("#command").inner_text()).split()[-4:-2] == ["1", "0"]
    assert run(page.locator(".dead-list code").inner_text()) == "Requeued 1\n"
