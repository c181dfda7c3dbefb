"""The installed pytest plugin: the marker `onnx_matrix` and the fixture `onnx_case`.

Every pytest run in the environment imports this module, so it imports only pytest, and adds no
option that could conflict with a project's. The rest is loaded when a marked test is collected.
"""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from onnx_matrix.pytest_plugin.hooks import SessionHooks
    from onnx_matrix.pytest_plugin.marked_test import OnnxCase

MARKER = "onnx_matrix"
FIXTURE = "onnx_case"
# The key of the encoded results in an xdist worker's `workeroutput`.
RESULTS_KEY = "onnx_matrix_results"
_HOOKS_NAME = "onnx-matrix-hooks"


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker."""
    config.addinivalue_line(
        "markers",
        f"{MARKER}(backend, **options): repeat the test for each ONNX case, which it gets as the "
        f"fixture {FIXTURE}. The options are those of onnx_matrix.run, except workers.",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize a marked test with its cases. The marker and the fixture require each other."""
    marker = _get_marker(metafunc.definition)
    if marker and FIXTURE not in metafunc.fixturenames:
        pytest.fail(
            f"{metafunc.definition.name} has the marker {MARKER}, so it must take the fixture "
            f"{FIXTURE} and call {FIXTURE}.check()",
            pytrace=False,
        )
    if marker:
        _ensure_hooks(metafunc.config).parametrize_test(metafunc, marker)


@pytest.fixture(name=FIXTURE)
def get_onnx_case(request: pytest.FixtureRequest) -> OnnxCase:
    """One case of a test with the marker `onnx_matrix`. Its method `check` runs the case."""
    if not _get_marker(request.node) or not hasattr(request, "param"):
        pytest.fail(f'{FIXTURE} needs @pytest.mark.{MARKER}("BACKEND") on the test', pytrace=False)
    return _ensure_hooks(request.config).create_case(request)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take the results of the xdist worker `node`, if it has collected a marked test."""
    if encoded_results := getattr(node, "workeroutput", {}).pop(RESULTS_KEY, None):
        _ensure_hooks(node.config).add_worker_results(encoded_results)


def _get_marker(item: pytest.Item) -> pytest.Mark | None:
    """Return the marker of `item`. Fail if it has several, of which only one would be tested."""
    if sum(marker.name == MARKER for marker in item.own_markers) > 1:
        pytest.fail(
            f"{item.name} has more than one marker {MARKER}. Write one test for each backend.",
            pytrace=False,
        )
    return item.get_closest_marker(MARKER)


def _ensure_hooks(config: pytest.Config) -> SessionHooks:
    """Return the plugin with the remaining hooks, registering it on the first call."""
    from onnx_matrix.pytest_plugin.hooks import SessionHooks

    if not isinstance(hooks := config.pluginmanager.get_plugin(_HOOKS_NAME), SessionHooks):
        config.pluginmanager.register(hooks := SessionHooks(), _HOOKS_NAME)
    return hooks
