"""Downloads from a mock Hugging Face Hub on the loopback interface."""

import pytest
from loopback_server import serve_responses
from sample_models import make_model
from support import get_fake_adapter


@pytest.fixture
def server(project):
    """A loopback HTTP server. See `serve_responses`."""
    with serve_responses(project) as server:
        yield server


def test_hub_address_accepts_repository_type_and_pull_request_revision(project, server):
    paths = {
        "hf://models/org/a/m.onnx": "/org/a/resolve/main/m.onnx",
        "hf://org/b@refs/pr/3/onnx/m.onnx": "/org/b/resolve/refs%2Fpr%2F3/onnx/m.onnx",
        "hf://datasets/org/c@v1/m.onnx": "/datasets/org/c/resolve/v1/m.onnx",
    }
    content = make_model("(float[2] x) => (float[2] y) { y = Abs(x) }").SerializeToString()
    server.responses = dict.fromkeys(paths.values(), content)
    project.env |= {
        "HF_ENDPOINT": server.url,
        "HF_HUB_ETAG_TIMEOUT": str(10**9),
        "ONNX_MATRIX_CACHE": str(project.directory / "cache"),
    }
    project.env["HF_HOME"] = str(project.directory / "home")
    project(
        "run", get_fake_adapter("Correct"), *(f"--cases={address}" for address in paths), status=0
    )

    assert list(project.read_outcomes().values()) == ["pass"] * 3
    assert set(paths.values()) <= set(server.paths)
