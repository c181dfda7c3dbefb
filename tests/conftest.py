import random
import time

import hypothesis
import pytest
from support import TemporaryProject

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--deadline", type=float, help="skip each test that starts after this Unix time"
    )
    parser.addoption("--order-seed", help="run the files in the random order of this seed")


def pytest_collection_modifyitems(config, items):
    """Shuffle the files, so that --deadline does not always skip the same ones."""
    if seed := config.option.order_seed:
        items.sort(key=lambda item: random.Random(f"{seed} {item.location[0]}").random())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if (deadline := item.config.option.deadline) and time.time() > deadline:
        pytest.skip("not run, since --deadline has passed")


@pytest.fixture
def project(tmp_path):
    """An empty project directory. Calling it runs the `onnx-matrix` command there."""
    temporary_project = TemporaryProject(tmp_path)
    yield temporary_project
    for process in temporary_project.list_processes():
        process.kill()
