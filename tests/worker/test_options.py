"""An option is applied or refused by name, and never ignored."""

import pytest
from support import FAKES_DIRECTORY, ROOT, select_node_cases

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.execution.client import Worker

PLANTED_ADAPTER = str(FAKES_DIRECTORY / "injected_faults.py")
SUBCLASS_SOURCE = f"""
import sys
sys.path.append({str(ROOT / "adapters")!r})
from ort_backend import OrtBackend

class Adapter(OrtBackend):
    @classmethod
    def prepare(cls, model, device="CPU", *, named=0, **options):
        options.pop("popped")
        prepared = super().prepare(model, device, **options)
        settings = prepared.session.get_session_options()
        assert settings.get_session_config_entry("session.disable_prepacking") == "1"
        return prepared
"""


def mark_slow(*values):
    """Return `values` as a parameter set that is marked `slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def mark_longest(*values):
    """Return `values` as a parameter set that is marked `slow` and `longest`."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.longest])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"options": {"optimisation": "none"}}, '"optimisation". Did you mean "optimization"?'),
        ({"rules": [{"include": ["neg"], "options": {"providr": ""}}]}, "rules no. 1: unknown"),
        ({"adapter": PLANTED_ADAPTER, "options": {"falt": ""}}, '"falt". Did you mean "fault"?'),
        mark_slow({"levels": {"off": {"optimization": "nonee"}}}, "levels.off: unknown"),
        mark_slow({"lossy": {"why": {"disabled_optimisers": []}}}, "lossy.why: unknown"),
        mark_slow({"command": ["true"], "options": {"threads": 1}}, 'unknown option "threads"'),
        mark_slow(
            {"adapter": PLANTED_ADAPTER, "levels": {"off": {"optimization": "none"}}}, "levels.off"
        ),
    ],
)
def test_unknown_option_is_usage_error(project, settings, expected):
    project.configure_backend("variant", extends="ort-cpu", **settings)
    assert expected in project("run", "variant", *select_node_cases("test_abs"), status=2).text


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        mark_slow("openvino", {"config": {"PERFORMANCE_HNT": "LATENCY"}}, '"PERFORMANCE_HINT"?'),
        mark_slow("checker", {"strict_mode": "false"}, "takes true or false"),
        mark_slow("reference", {"verbos": 1}, '"verbose"?'),
        mark_longest("openvino", {"config": {"PERFORMANCE_HINT": "LATNCY"}}, "LATNCY"),
        mark_longest("openvino", {"target": "CPUU"}, "unknown target"),
        mark_longest("ort-openvino", {"provider_options": {"precison": "FP32"}}, "precison"),
        mark_longest("ort-openvino", {"provider_options": {"device_type": "CPX"}}, "no node"),
        mark_longest("iree", {"compiler_flags": ["--nope"]}, "--nope"),
        mark_longest("torch", {"experimentl": True}, '"experimental"?'),
        mark_longest("onnx-tf", {"strct": True}, '"strict"?'),
        *(mark_longest(name, {"a": 1}, '"a"') for name in ("tract", "opencv", "tvm", "ort-web")),
    ],
)
def test_built_in_adapter_checks_options(project, name, options, expected):
    project.configure_backend(name, options=options)
    assert expected in project("run", name, *select_node_cases("test_abs"), status=2).text


def test_subclass_options_are_accepted_and_boolean_reaches_ort_as_1(project):
    project.write("adapter.py", SUBCLASS_SOURCE)
    options = {"named": 1, "popped": 1, "session_config": {"session.disable_prepacking": True}}
    project.configure_backend("variant", extends="ort-cpu", adapter="adapter.py", options=options)
    project("run", "variant", *select_node_cases("test_abs"), status=0)


def test_inherited_levels_with_unsupported_options_are_dropped(project, monkeypatch):
    project.configure_backend(
        "variant",
        extends="ort-cpu",
        adapter=PLANTED_ADAPTER,
        options={"fault": "replace_erf_with_neg"},
    )
    monkeypatch.chdir(project.directory)
    with Worker(find_backend(find_project(), "variant")) as worker:
        assert worker.backend.levels and worker.backend.lossy
        assert not worker.wait_until_ready().optimizers
        assert not worker.backend.levels and not worker.backend.lossy
