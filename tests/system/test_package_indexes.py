"""Listing a package's releases, mostly from mock indexes and proxies on the loopback interface."""

import io
import json
import zipfile

import pytest
from loopback_server import serve_responses
from packaging.version import Version
from support import get_fake_adapter, select_node_cases

from onnx_matrix.system.package_indexes import list_npm_releases, list_python_releases


@pytest.fixture
def server(project):
    """A loopback HTTP server. See `serve_responses`."""
    with serve_responses(project) as server:
        yield server


def publish_releases(server, attributes_by_version):
    """Serve a wheel of the package `tiny` for each version, with its link's HTML attributes."""
    links = []
    for version, attributes in attributes_by_version.items():
        name, content = f"tiny-{version}-py3-none-any.whl", io.BytesIO()
        with zipfile.ZipFile(content, "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n"
            wheel.writestr(f"tiny-{version}.dist-info/METADATA", metadata)
        server.responses[f"/{name}"] = content.getvalue()
        links.append(f'<a href="/{name}" {attributes}>{name}</a>')
    server.responses["/tiny/"] = "".join(links).encode()


def run_bisect(project, status):
    """Bisect the package `tiny`, assert the exit status `status`, and return the output."""
    project.configure_backend(
        "tiny", adapter=get_fake_adapter("Correct"), package="tiny", requirements=["tiny"]
    )
    return project(
        "bisect", "tiny", *select_node_cases("test_abs"), "--from=1", "--to=2", status=status
    ).text


def test_listing_has_post_releases_and_yanked_bounds(server, monkeypatch):
    releases = dict.fromkeys(["0.9", "1.1", "1.1.post1", "1.2rc1", "1.4", "2.0rc1", "2.0"], "")
    releases |= {"1.0": "data-yanked", "1.2": "data-yanked", "1.3": 'data-requires-python=">=3.12"'}
    publish_releases(server, releases)
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    actual = list_python_releases("tiny", Version("1.0"), Version("2.0rc1"))
    assert actual == ["1.0", "1.1", "1.1.post1", "1.3", "1.4", "2.0rc1"]


@pytest.mark.parametrize(
    ("http_status", "offline", "expected"),
    [(401, "0", "401"), (403, "0", "403"), (404, "0", "not found"), (404, "1", "network")],
)
def test_bisect_reports_index_failure(project, server, http_status, offline, expected):
    server.default_status = http_status
    project.env |= {"UV_DEFAULT_INDEX": server.url, "UV_OFFLINE": offline}
    output = " ".join(run_bisect(project, status=3).split())
    assert "could not list the releases of tiny" in output and expected in output


def test_project_proxy_setting_reaches_uv(project, server):
    project.write("uv.toml", f'http-proxy = "{server.url}"\nindex-url = "{server.url}/index"\n')
    run_bisect(project, status=3)
    assert server.paths == [f"{server.url}/index/tiny/"]  # A proxy gets the absolute URL.


def test_npm_listing_is_sorted_and_omits_prereleases(project, server, monkeypatch):
    version_names = ["1.10.0", "1.9.0", "1.9.1-dev.1", "1.11.0", "2.0.0"]
    versions = {name: {"name": "tiny", "version": name} for name in version_names}
    document = {"name": "tiny", "dist-tags": {"latest": "2.0.0"}, "versions": versions}
    server.responses["/tiny"] = json.dumps(document).encode()
    monkeypatch.setenv("npm_config_registry", server.url)
    monkeypatch.setenv("npm_config_cache", str(project.directory))
    monkeypatch.setenv("npm_config_update_notifier", "false")
    actual = list_npm_releases("tiny", Version("1.9.0"), Version("1.11.0"))
    assert actual == ["1.9.0", "1.10.0", "1.11.0"]


@pytest.mark.longest
@pytest.mark.slow
def test_bisect_lists_npm_releases_of_ort_web(project):
    output = project(
        "bisect",
        "ort-web",
        *select_node_cases("test_abs"),
        "--from=1.30.0",
        "--to=1.31.1",
        status=0,
    )
    assert "pass throughout, 1.30.0..1.31.1" in output.text
