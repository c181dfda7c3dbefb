"""Classification of ONNX Runtime's errors as refusals or faults."""

import pytest
from class_token_graph import CLASS_TOKEN_GRAPH
from sample_models import make_model
from support import ROOT


def test_error_caused_only_by_optimizer_is_not_refusal(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "adapters")
    from ort_refusals import detect_optimizer_error, is_refusal

    def raise_not_implemented(op):
        raise RuntimeError(f"NOT_IMPLEMENTED : Could not find an implementation for {op}(1) node")

    def is_refused(op, prepare_unoptimized):
        with (
            pytest.raises(Exception) as caught,
            detect_optimizer_error(make_model(CLASS_TOKEN_GRAPH), prepare_unoptimized),
        ):
            raise_not_implemented(op)
        return is_refusal(caught.value)

    assert not is_refused("FusedMatMul", lambda: None)
    assert is_refused("Expand", lambda: None) and is_refused(
        "Less", lambda: raise_not_implemented("Less")
    )
    assert not is_refusal(RuntimeError("OP not supported by CUDNN Frontend"))
