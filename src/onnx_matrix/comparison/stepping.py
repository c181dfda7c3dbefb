"""Checks that a decoder gives the same logits in steps as for one long prompt."""

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, CaseData
from onnx_matrix.comparison.divergence import CallLogits, iterate_logits, pair_with_long_prompt
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.tolerance import widen_tensor


def find_stepping_error(case: Case, content: CaseData) -> str:
    """Return the first call whose exact logits differ from the long prompt's, or "" if none does.

    `content` has the exact outputs and their noise. A backend that matches them in each call then
    agrees with itself too.
    """
    if any("DynamicQuantize" in op for op in case.metadata.ops):
        return ""  # The scale of each activation then depends on all tokens of the call.
    outputs = [data.outputs or [] for data in content.data_sets]
    all_logits = list(iterate_logits(outputs, content.data_sets))
    for prompt, in_prompt, other, in_other in pair_with_long_prompt(all_logits):
        deviations = [_get_deviations(item, content) for item in (prompt, other)]
        if deviations[0] is not None and deviations[1] is not None:
            noise = Noise(np.hypot(deviations[0][:, in_prompt], deviations[1][:, in_other]))
            expected, actual = prompt.values[:, in_prompt], other.values[:, in_other]
            if noise.measure_errors(widen_tensor(actual), widen_tensor(expected)).worst > 1:
                return other.call.label
    return ""


def _get_deviations(logits: CallLogits, content: CaseData) -> Array | None:
    """Return the standard deviation of each of `logits` under rounding, if that was simulated."""
    noise = content.data_sets[logits.data_set_index].noise
    deviations = noise and getattr(noise[logits.call.logits or 0], "deviations", None)
    has_each = deviations is not None and np.size(deviations) == logits.values.size
    return np.reshape(np.asarray(deviations), logits.values.shape) if has_each else None
