"""The project's uv settings reach uv."""

import pytest
from loopback_server import serve_responses
from support import get_fake_adapter, select_node_cases


@pytest.fixture
def server(project):
    """A loopback HTTP server. See `serve_responses`."""
    with serve_responses(project) as server:
        yield server


def test_project_python_downloads_setting_reaches_uv(project, server):
    project.write("uv.toml", 'python-downloads = "never"\n')
    project.env |= {
        "UV_PYTHON_INSTALL_MIRROR": server.url,
        "UV_PYTHON_INSTALL_DIR": str(project.directory),
    }
    project.env.pop("UV_PYTHON_DOWNLOADS", None)
    project.configure_backend(
        "old", adapter=get_fake_adapter("Correct"), requirements=["onnx"], python="==3.14.0"
    )
    output = project("run", "old", *select_node_cases("test_abs"), status=3).text
    assert "needs Python" in output and "never" in output and not server.paths
