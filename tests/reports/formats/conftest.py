"""One browser tab, and pages that many tests open in it from `file://`."""

import shutil

import pytest
from fuzzing_setup import WRONG_TANH_FAULT, configure_fuzz_target
from sample_failures import write_failing_models
from sample_models import write_network
from support import TemporaryProject

from onnx_matrix.reports.formats.page import render_page
from onnx_matrix.reports.matrix import Matrix

BROWSERS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox", "firefox-esr")}
FIREFOX_TESTS_IN_CI = ("test_wrong_border", "test_finding_has", "test_focus_survives")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `longest` each repetition in Firefox, except those that depend most on a browser."""
    for item in items:
        if "[firefox" in item.name and not item.name.startswith(FIREFOX_TESTS_IN_CI):
            item.add_marker(pytest.mark.longest)


@pytest.fixture(scope="session", params=BROWSERS)
def shared_tab(request):
    """The only tab of Chromium or of Firefox."""
    from playwright.sync_api import sync_playwright

    if not (path := next(filter(None, map(shutil.which, BROWSERS[request.param])), None)):
        pytest.skip(f"needs {request.param} on the PATH")
    with sync_playwright() as playwright:
        channel = {"channel": "moz-firefox"} if request.param == "firefox" else {}
        browser = getattr(playwright, request.param).launch(executable_path=path, **channel)
        tab = browser.new_page()
        tab.set_default_timeout(20_000)
        yield tab
        browser.close()


@pytest.fixture
def open_page(shared_tab):
    """A function that loads a page anew. A script error or a request for another file fails."""
    errors, urls, opened_urls = [], [], {"about:blank"}
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: urls.append(request.url.partition("#")[0]),
    }

    def load_page(path, fragment="", width=1280):
        opened_urls.add(path.as_uri())
        shared_tab.goto("about:blank")
        shared_tab.set_viewport_size({"width": width, "height": 700})
        shared_tab.goto(f"{path.as_uri()}#{fragment}")
        shared_tab.locator("[aria-busy]").first.wait_for(state="detached")
        return shared_tab

    for event, listener in listeners.items():
        shared_tab.on(event, listener)
    yield load_page
    for event, listener in listeners.items():
        shared_tab.remove_listener(event, listener)
    assert not errors and set(urls) <= opened_urls


@pytest.fixture(scope="session")
def write_page(tmp_path_factory):
    """A function that writes the page of some records and attachments, and returns its path."""

    def write_records(records, attachments=None):
        path = tmp_path_factory.mktemp("page") / "index.html"
        path.write_text(render_page(Matrix(records, attachments)), encoding="utf-8")
        return path

    return write_records


@pytest.fixture(scope="session")
def real_page(tmp_path_factory):
    """The page of real runs of `run`, `layers` and `fuzz`, alone in a directory, as if sent."""
    project = TemporaryProject(tmp_path_factory.mktemp("project"))
    write_failing_models(project)
    project("run", "faulty", "--cases=models", "-n1", status=1)
    project("run", "faulty", "--cases=models/border.onnx", "--show-values", status=1)
    project("run", "ort-cpu", "--cases=models/tail.onnx", "--coverage", status=0)
    write_network(project, "net.onnx")
    write_network(project, "copy.onnx", activation="Abs")
    project("layers", "ort-cpu", "--cases=copy.onnx", "--original=net.onnx", status=1)
    project("layers", "faulty", "--cases=models/border.onnx", status=1)
    project(*configure_fuzz_target(project, WRONG_TANH_FAULT), status=1)
    project("report", status=1)
    return (project.directory / "reports/index.html").copy_into(tmp_path_factory.mktemp("sent"))
