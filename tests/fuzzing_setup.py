"""Faulty backends, commands and generated graphs for the tests of `fuzz`."""

from random import Random

import numpy as np
from support import ROOT

from onnx_matrix.expectations.file import ExpectationFile
from onnx_matrix.fuzzing.campaign import FuzzJob
from onnx_matrix.generation.graphs import OPSETS, generate_graph_case

FAULTY_ORT_ADAPTER = """
import os, sys
sys.path.append({directory!r})
from ort_backend import OrtBackend

class Faulty(OrtBackend):
    optimizers = ["Earlier", "Culprit", "Later"]

    @classmethod
    def prepare(cls, model, device="CPU", disabled_optimizers=(), **options):
        for node in model.graph.node:
            {fault}
        return super().prepare(model, device, optimization="none")
"""
WRONG_TANH_FAULT = (
    'if node.op_type == "Tanh" and "Culprit" not in disabled_optimizers: node.op_type = "Neg"'
)


def fuzz_operator(project, op, *options, status):
    """Fuzz `op` on the backend `subject`, assert the exit `status`, and return the output."""
    arguments = ["fuzz", "subject", f"--op={op}", "--seed=1", "--budget=0.7", "-n1", *options]
    return project(*arguments, status=status).text


def configure_fuzz_target(project, fault, budget=1):
    """Declare the backend `faulty`, and return the arguments that fuzz its Tanh.

    The backend is ONNX Runtime, and executes the statement `fault` for each `node` of a model.
    """
    project.write(
        "faulty.py", FAULTY_ORT_ADAPTER.format(directory=str(ROOT / "adapters"), fault=fault)
    )
    project.configure_backend(
        "faulty", extends="ort-cpu", adapter="faulty.py:Faulty", levels={}, lossy={}
    )
    return ["fuzz", "faulty", "--op=tanh", "--seed=1", f"--budget={budget}", "-n1"]


def make_fuzz_job(backend, entries, expectations_directory=""):
    """Return a job that searches nothing, and whose expectation file has `entries`."""
    return FuzzJob(
        subject=backend,
        baseline=None,
        expectations=ExpectationFile(expect=tuple(entries)),
        expectations_directory=str(expectations_directory),
        seed=0,
        budget=0,
        ops=(),
        output_directory="",
        staging_directory="",
    )


def generate_graph_cases(seed, count):
    """Return the graph cases that `count` attempts at generation give from `seed`."""
    rng = Random(seed)
    with np.errstate(all="ignore"):
        attempts = [generate_graph_case(rng, rng.choice(OPSETS)) for _ in range(count)]
    return [attempt[0] for attempt in attempts if attempt]
