"""Validation of ONNX Runtime's options."""

import numpy as np
import pytest
from sample_models import make_model

import onnx_matrix


def test_invalid_option_raises_usage_error_through_python_api():
    backend = onnx_matrix.backend("ort-cpu")
    abs_model = make_model("(float[1] x) => (float[1] y) { y = Abs(x) }")
    for options, expected in [
        ({"optimisation": "none"}, '"optimization"'),
        ({"optimization": "nonee"}, 'Did you mean "none"'),
        ({"provider": "CpuExecutionProvider"}, '"CPUExecutionProvider"'),
        ({"provider_options": {"threads": 1}}, "has no provider_options"),
        ({"disabled_optimizers": "ConstantFolding"}, "takes a list"),
        ({"disabled_optimizers": ["ConstantFoldng"]}, '"ConstantFolding"'),
        ({"session_config": {"session.disable_prepackng": 1}}, '"session.disable_prepacking"'),
        ({"session_config": {"session": {"disable_prepacking": 1}}}, "in quotes"),
        ({"session_config": {"session.disable_prepacking": "true"}}, "Use 1 or 0"),
    ]:
        with pytest.raises(onnx_matrix.MatrixError, match=expected) as caught:
            backend.prepare(abs_model, **options)
        assert caught.value.status == 2
    optimizer_names = ["GeluApproximation", "Level1_RuleBasedTransformer", "ConstantFolding"]
    assert backend.run_model(abs_model, np.float32([-1]), disabled_optimizers=optimizer_names)[
        0
    ] == [1]
