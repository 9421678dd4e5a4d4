"""Every Python snippet in the docs runs, and every link leads somewhere."""

import re

import pytest
from support import ROOT, run_script, slow

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [PAGES[0], *(slow(p) for p in PAGES[1:] if SNIPPET.search(p.read_text()))], ids=name
)
def test_a_pages_snippets_run_as_one_script(page, tmp_path):
    snippets = SNIPPET.findall(page.read_text())
    for _, source in snippets:
        compile(source, name(page), "exec")
    source = "\n".join(source for needs_more, source in snippets if not needs_more)
    run_script(tmp_path, source, env={"CALLQ_URI": str(tmp_path / "jobs.db")})


@pytest.mark.slow
def test_the_web_app_passes_the_test_that_its_page_gives(tmp_path):
    (_, app), (_, test), *_ = SNIPPET.findall((ROOT / "docs/web-apps.md").read_text())
    run_script(tmp_path, f"{app}\n{test}\nimport pytest\ntest_ask(pytest.MonkeyPatch())")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
