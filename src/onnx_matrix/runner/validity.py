"""Telling a backend's failure from a model that ONNX does not define."""

import re

import onnx

from onnx_matrix.cases.content import CaseData
from onnx_matrix.cases.model_files import detach_external_data, load_graph

# Shape inference cannot read the weights that stay on disk.
_UNREAD_WEIGHTS = re.compile(r"Cannot parse data from external tensors|Please load external data")
_MAX_MESSAGE_LENGTH = 300


def find_checker_error(content: CaseData, has_outputs: bool) -> str:
    """Return the first error of onnx's full checker on the model of `content`, or "".

    If the backend `has_outputs`, only a malformed node counts: a wrong declaration does not
    explain wrong values, and an operator that the checker lacks is the backend's extension.
    """
    model = load_graph(content.model)
    detach_external_data(model)
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        inference_error = ""
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        inference_error = "" if _UNREAD_WEIGHTS.search(str(error)) else str(error)
    try:
        onnx.checker.check_model(model)
        message = "" if has_outputs else inference_error
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        message = str(error)
        if has_outputs and ("Bad node spec" not in message or "No Op registered" in message):
            message = ""
    return message.strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]
