"""The pytest plugin that runs the shared suites through the scheduler. nox uses it.

It has the options of `run`, which could conflict with a project's, so only `-p` or the suites'
conftest.py loads it. The plugin that is always loaded is `onnx_matrix.pytest_plugin`.
"""

import functools
import os
import re
from pathlib import Path

import msgspec
import pytest

from onnx_matrix.config import options
from onnx_matrix.config.actions import StoreOnce
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY, is_onnx_matrix_checkout
from onnx_matrix.system.errors import MatrixError, UsageError, report_error
from onnx_matrix.system.logs import enable_verbose_logging
from onnx_matrix.system.tuning import configure_process

# The key of the encoded plan in an xdist worker's `workerinput`.
PLAN_KEY = "onnx_matrix_plan"
SUITES_DIRECTORY = DEFAULTS_DIRECTORY / "suites"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add --backend and the options of `onnx-matrix run` to pytest."""
    add_option = functools.partial(parser.getgroup("onnx-matrix").addoption, action=StoreOnce)
    add_option("--backend", metavar="NAME", help="the backend to run the ONNX suites on")
    options.add_selection_options(add_option)
    options.add_model_options(add_option)
    options.add_failed_option(add_option)
    options.add_coverage_option(add_option)
    # pytest-timeout defines --timeout.
    options.add_run_options(add_option, timeout_flag="--case-timeout")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Make the plan, or decode it in an xdist worker, and register this process's plugins."""
    if config.option.help or config.option.version:
        return
    if config.args_source != pytest.Config.ArgsSource.ARGS and is_suites_directory(config.rootpath):
        config.args[:] = [str(config.rootpath)]  # As under nox, which runs no tests of a project.
    config.args[:] = map(_resolve_node_id, config.args)
    collects_all_suites = not any(map(_is_suites_argument, config.args))
    if all(map(_is_suites_argument, config.args)):  # It would affect the project's own tests.
        configure_process()
    # Not `option.verbose`, in which the -q of a nox session would cancel a -v.
    if any(re.fullmatch(r"-v+|--verbose", word) for word in config.invocation_params.args):
        enable_verbose_logging()
    # Deferred, to keep --help and --version fast.
    from onnx_matrix.config.project import find_project
    from onnx_matrix.plugin.collection import Collection
    from onnx_matrix.plugin.running import Runner
    from onnx_matrix.runner.plan import Plan, make_plan, parse_options
    from onnx_matrix.runner.remote import localize_plan

    if encoded_plan := getattr(config, "workerinput", {}).get(PLAN_KEY):
        plan = localize_plan(msgspec.json.decode(encoded_plan, type=Plan))
        cases = plan.shard.select_cases(plan.select_cases().cases)
        config.pluginmanager.register(Collection(cases, collects_all_suites))
        config.pluginmanager.register(Runner(plan, cases))
        return
    # Deferred: xdist workers do not need these.
    from onnx_matrix.plugin.recorder import Recorder
    from onnx_matrix.runner.reruns import NOTHING_TO_RERUN_MESSAGE, make_rerun_plans

    try:
        if not config.option.backend:
            raise UsageError("name a backend: pytest suites --backend ort-cpu")
        project, plan_options = find_project(), parse_options(config.option)
        # With -n or --dist, xdist manages the --tx workers. Otherwise the scheduler does.
        is_distributed = getattr(config.option, "dist", "no") != "no" and bool(
            plan_options["remotes"]
        )
        if is_distributed:
            plan_options["remotes"] = ()
        if getattr(config.option, "numprocesses", None) == 0:
            plan_options["workers"] = 1
        if config.option.failed:
            ((name, rerun_plan),) = make_rerun_plans(
                project, [config.option.backend], plan_options
            ).items()
            plan = rerun_plan or pytest.exit(NOTHING_TO_RERUN_MESSAGE.format(name), 0)
        else:
            plan = make_plan(project, config.option.backend, **plan_options)
        selected = plan.select_cases()
        cases = plan.shard.select_cases(selected.cases)
        config.pluginmanager.register(Collection(cases, collects_all_suites))
        if not (config.option.collectonly or config.getoption("setuponly", False)):
            config.pluginmanager.register(Recorder(project, plan, selected, is_distributed))
            if not is_distributed:
                config.pluginmanager.register(Runner(plan, cases))
    except (MatrixError, OSError) as error:
        pytest.exit("onnx-matrix ran nothing", report_error(error))


def is_suites_directory(path: Path) -> bool:
    """Return whether `path` is the directory of the built-in suites, or that of a checkout."""
    return path.name == "suites" and is_onnx_matrix_checkout(path.parent)


def _is_suites_argument(argument: str) -> bool:
    """Return whether `argument`, a path or a node ID, is within the built-in suites."""
    path = Path(os.path.abspath(argument.partition("::")[0]))  # noqa: PTH100
    return is_suites_directory(path) or is_suites_directory(path.parent)


def _resolve_node_id(argument: str) -> str:
    """Return `argument`, with an absolute path if it is like `official.py::node::test_abs`."""
    match = re.match(r"(\w+\.py)::", argument)
    is_case = match and not Path(match[1]).exists() and (SUITES_DIRECTORY / match[1]).exists()
    return f"{SUITES_DIRECTORY}/{argument}" if is_case else argument
