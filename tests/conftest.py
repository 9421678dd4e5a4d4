import pytest
from support import require


@pytest.fixture
def page():
    """A page in the system's headless Chromium."""
    from playwright.sync_api import sync_playwright

    chromium = require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser.new_context(viewport={"width": 1200, "height": 850}).new_page()
        browser.close()
