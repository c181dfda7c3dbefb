import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Load the onnx-matrix plugin.

    Unlike `pytest_plugins`, this also works if pytest is not passed this directory's path.
    """
    pluginmanager.import_plugin("onnx_matrix.plugin")
