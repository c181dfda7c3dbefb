"""Arguments, records and commands for the tests of `qualify`."""

from sample_records import make_result, store_record
from support import configure_faulty_backends, select_node_cases

OLD_AND_NEW = ["--baseline", "old", "--candidate", "new"]
CUSTOM_OPERATOR_GRAPH = "(float[n, 2] x) => (float[n, 2] y) { a = Relu(x) y = com.acme.Foo(a) }"
ABS_AND_NEG_CASES = select_node_cases("test_abs", "test_neg")
ORT_RELEASES = ["--baseline", "ort-cpu@1.0", "--candidate", "ort-cpu@2.0"]
QUALIFY_MODELS = ["qualify", "--baseline=ort-cpu", "--candidate=subject", "--cases=models"]


def qualify_faulty_backends(project, old, new, *selection, status, policy=None):
    """Run `qualify` from `old` to `new`, assert the exit `status`, and return the output.

    `old` and `new` are each the name of a fault in fakes/faulty.py, or a backend's table.
    """
    configure_faulty_backends(project, policy, old=old, new=new)
    text = project("qualify", *OLD_AND_NEW, *selection, status=status).text
    assert text.splitlines()[-1].startswith("NOT QUALIFIED" if status else "QUALIFIED")
    return text


def store_ort_record(project, backend, outcome, **header_fields):
    """Store a record in stored/ in which test_abs has `outcome` and test_neg passes."""
    results = [make_result("node/test_abs", outcome), make_result("node/test_neg", op="Neg")]
    header_fields.setdefault("version", backend.partition("@")[2] or "1.32.0")
    return store_record(
        project, backend, results, "stored", adapter="ort_backend.py", **header_fields
    )
