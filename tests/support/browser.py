"""Pages as headless Chromium shows them."""

import shutil
from contextlib import contextmanager

import pytest

HOSTILE = "<script>alert(1)</script> =1+1 $x^$"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def page_opener():
    from playwright.sync_api import sync_playwright

    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        pytest.skip("Chromium is not on the PATH")

    @contextmanager
    def open_page(file):
        page, events = browser.new_page(), []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(
                kind, lambda event, kind=kind: events.append((kind, getattr(event, "url", event)))
            )
        page.goto(file.as_uri())
        yield page
        assert [each for each in events if not str(each[1]).startswith("data:")] == [
            ("request", file.as_uri())
        ]
        assert page.locator("script").count() == 0
        page.close()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield open_page


def drawn(page, selector):
    """How many such images there are. Each must have been painted in more than two colours."""
    colours = page.eval_on_selector_all(
        selector,
        """images => images.map(image => {
            const context = new OffscreenCanvas(64, 64).getContext("2d");
            context.drawImage(image, 0, 0, 64, 64);
            return new Set(new Uint32Array(context.getImageData(0, 0, 64, 64).data.buffer)).size;
        })""",
    )
    assert all(count > 2 for count in colours)
    return len(colours)
