"""Synthetic records, for the commands that only read records."""

from onnx_matrix.cases.case import ModelMetadata
from onnx_matrix.records.record import (
    Environment,
    Header,
    Record,
    compute_cases_digest,
    encode_record,
)
from onnx_matrix.records.result import Outcome, Result, Stage

MARKUP = '</script><img src=x onerror="document.title=1">{{data}} | **bold**'


def make_result(case, outcome="pass", message="", op="Abs", **fields):
    """Return the result of a node case that tests `op`. `fields` override the defaults."""
    return Result(
        case=case,
        outcome=Outcome(outcome),
        stage=Stage.RUN,
        message=message,
        seconds=0,
        **{"suite": "node", "facts": ModelMetadata(subject=op, ops={op or "Add": 13}), **fields},
    )


def make_record(backend, results, version="1.0", **header_fields):
    """Return a record of `results`. `header_fields` override the defaults of its header."""
    defaults = {
        "adapter": backend,
        "started": "2027-01-01T00:00:00+00:00",
        "corpus": {"node": "onnx 1.24.0"},
        "cases": len(results),
        "cases_digest": compute_cases_digest(item.case for item in results),
        "command": (backend,),
    }
    header = Header(
        format=1,
        backend=backend,
        environment=Environment(version=version),
        **defaults | header_fields,
    )
    return Record(header, results)


def store_record(project, backend, results, out="reports", **header_fields):
    """Write a record of `results` under the directory `out`, and return its path."""
    return project.write(
        f"{out}/{backend}/results.jsonl",
        encode_record(make_record(backend, results, **header_fields)),
    )
