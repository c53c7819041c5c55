"""The browser in which the report is tested. A test also fails on a console message, a dialog or a request."""

import shutil

import popsim
import pytest
from models import mlp
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "these tests need chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    page, path, trouble = browser.new_page(), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url.partition("#")[0] == path.as_uri() or trouble.append(request.url))

    def show(html, fragment=""):
        path.write_text(html, encoding="utf-8")
        page.goto("about:blank")
        page.goto(path.as_uri() + fragment)
        return page

    yield show
    page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def profile():
    return popsim.profile(mlp((256, 512, 64)), dims={"batch": 32})
