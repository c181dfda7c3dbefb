"""Validity of the stored records of a backend that is a program."""

from sample_records import make_result

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.digests import compute_backend_digests
from onnx_matrix.records.record import Header, Record
from onnx_matrix.release.evidence import find_staleness_gaps
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler


def test_stored_program_record_requires_identical_version_output():
    def make_program_plan(*version_command):
        return Plan(
            subject=Backend(
                name="p", adapter="", command=("true",), version_command=version_command
            )
        )

    tested_plan = make_program_plan("echo", "1.0 commit abc")
    with Scheduler(tested_plan) as scheduler:
        header = {
            "environment": scheduler.provenance.environment,
            "digests": compute_backend_digests(tested_plan.subject),
        }
    stored_record = Record(Header(format=1, backend="p", **header), [make_result("a")])
    assert not list(find_staleness_gaps(tested_plan, stored_record, {}))
    assert "in its code" in next(
        find_staleness_gaps(make_program_plan("echo", "1.0 commit def"), stored_record, {})
    )
    assert "Give it a version_command" in next(
        find_staleness_gaps(make_program_plan(), stored_record, {})
    )
