"""Models and faulty backends for the tests of `reduce`, lossy rewrites and injected faults."""

from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace
from sample_models import make_model
from support import FAKES_DIRECTORY

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.fuzzing.naming import diagnose_failure
from onnx_matrix.records.result import FAULT_OUTCOMES
from onnx_matrix.reduction.evaluators import convert_to_graph_case
from onnx_matrix.reduction.shrinker import Shrinker
from onnx_matrix.reduction.symptoms import bisect_optimizers, is_same_failure_kind
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler

BRANCHING_GRAPH = """
    (float[2, 2] x, bool flag) => (float[2, 2] y, float[2, 2] z) <float[2] w = {1, 2}> {
        a = Tanh(x) b = Add(a, w) c = Neg(b) d = Sin(c) z = Cos(d)
        e = If(flag) <
            then_branch = g1 () => (float[2, 2] t) { t = Erf(c) },
            else_branch = g2 () => (float[2, 2] u) { u = Abs(a) }
        >
        y = Mul(e, d)
    }"""
FAULTY_ADAPTER = """
import os, sys, time
sys.path.append({directory!r})
from misbehaving import Correct, PreparedModel

class Faulty(Correct):
    @classmethod
    def prepare(cls, model, device="CPU", **options):
        if "Erf" in str(model.graph):
            {fault}
        return PreparedModel(cls, model)
"""
GEMM_TEMPLATE = """(uint8[1, 2] x) => (float[1, 2] y)
<float s = {%s}, uint8 z = {128}, int8[2, 2] w = {1, 2, 3, 4}, int8 wz = {0},
 float[2] b = {%s}, float so = {%s}>
{ a = DequantizeLinear(x, s, z) W = DequantizeLinear(w, s, wz) %s }"""
REQUANTIZED_GEMM_NODES = (
    "t = Gemm(a, W, b) q = QuantizeLinear(t, so, z) y = DequantizeLinear(q, so, z)"
)
GEMM_INPUT = np.uint8([[129, 130]])


def configure_injected_fault(project, fault):
    """Declare the backend `injected`: ONNX Runtime, with the function `fault` applied to models."""
    adapter = f"{FAKES_DIRECTORY / 'injected_faults.py'}:InjectedFaultBackend"
    project.configure_backend(
        "injected", extends="ort-cpu", adapter=adapter, options={"fault": fault}
    )


def write_reduce_inputs(project, fault):
    """Write net.onnx and an adapter, and return the arguments that reduce the model into bug/.

    `fault` is a statement that the adapter executes when it prepares a model with Erf.
    """
    project.write("faulty.py", FAULTY_ADAPTER.format(directory=str(FAKES_DIRECTORY), fault=fault))
    project.write("net.onnx", make_model(BRANCHING_GRAPH).SerializeToString())
    return ["reduce", "faulty.py:Faulty", "--cases", "net.onnx", "--out", "bug"]


def parse_model(graph, opset=17):
    """Return a model of `graph`, which also imports version 1 of Microsoft's domain and 3 of ML."""
    model = make_model(graph, opset)
    for domain, version in (("com.microsoft", 1), ("ai.onnx.ml", 3)):
        if domain in graph:
            model.opset_import.add(domain=domain, version=version)
    model.ir_version = 10
    return model


def make_graph_case(graph, opset=17, **inputs):
    """Return the evaluated case of `graph`, which is in ONNX's text syntax, for `inputs`."""
    candidate = convert_to_graph_case(parse_model(graph, opset), [list(inputs.values())])
    with np.errstate(all="ignore"):
        return candidate.prune_and_evaluate()


def make_ort_backend(fault=""):
    """Return `ort-cpu`, with the function `fault` of injected_faults.py applied to its models."""
    backend = find_backend(find_project(), "ort-cpu")
    if not fault:
        return backend
    adapter = f"{FAKES_DIRECTORY / 'injected_faults.py'}:InjectedFaultBackend"
    return replace(
        backend, adapter=adapter, options={"fault": fault}, levels={}, lossy={}, script=""
    )


@contextmanager
def start_scheduler(backend):
    """Yield a scheduler for `backend`, set up as a search has it."""
    with (
        Scheduler(Plan(subject=backend, should_retry=False)) as scheduler,
        np.errstate(all="ignore"),
    ):
        yield scheduler


def shrink_and_diagnose(scheduler, graph_case):
    """Return the Diagnosis of the failure of `graph_case`, after shrinking it."""

    def run_graph(candidate):
        return scheduler.run_case(candidate.make_case("graph"))

    failure = run_graph(graph_case)
    assert failure.outcome in FAULT_OUTCOMES
    shrinker = Shrinker(graph_case, lambda x: is_same_failure_kind(failure, run_graph(x)))
    shrinker.drop_nodes()
    shrinker.simplify_case()
    result = run_graph(shrinker.best)
    bisection = bisect_optimizers(scheduler, shrinker.best.make_case("graph"), result)
    return diagnose_failure(scheduler, shrinker.best, result, bisection)
