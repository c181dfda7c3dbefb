"""Asks the reference whether a correct backend may miss a case's fixed tolerance as one has."""

import functools

import msgspec
from msgspec.structs import replace

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import REFERENCE_NAME, UnverifiedReason
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.system.memos import memoize_result

_ROUNDING_MESSAGE = f"A correct implementation has errors of this size, by {REFERENCE_NAME}."
_FAINT_MESSAGE = f"By {REFERENCE_NAME}, rounding changes this output entirely."


def find_exemption(case: Case, content: CaseData, outputs: Outputs, oracle_name: str) -> str:
    """Return why `outputs` may differ from those in `content`, or "" if they may not.

    `oracle_name` is the backend that computed those, or "" if they are stored. The answer is
    kept in the cache for the same case and, bit for bit, the same outputs.
    """
    if any(data.outputs is None or data.allowed for data in content.data_sets):
        return ""
    compute = functools.partial(_compute_exemption, case, content, outputs, oracle_name)
    try:
        # A model in a file is not stored, since its weights may be large or in other files.
        if not isinstance(content.model, bytes) or any(data.call for data in content.data_sets):
            return compute()
        settings = msgspec.msgpack.encode([replace(case, source=None), oracle_name])
        data_sets = [[data.inputs, data.overrides, data.outputs] for data in content.data_sets]
        key = wire.hash_frame(content.output_names, [settings, content.model, data_sets, outputs])
        return memoize_result("exemptions", key.hexdigest(), str, compute)
    except UndefinedError:  # This is not stored, since the cause may be a lack of memory.
        return ""


def _compute_exemption(case: Case, content: CaseData, outputs: Outputs, oracle_name: str) -> str:
    """Return the result of `find_exemption`, from the exact answer and its simulated rounding."""
    # These import every operator, which a run with only stored exemptions does not need.
    from onnx_matrix.cases.output_rules import infer_output_rules
    from onnx_matrix.oracles.answer import ExactAnswer
    from onnx_matrix.oracles.exact import Reference

    reference = Reference(case, content)
    if reading := ExactAnswer(reference).find_reading(outputs):
        return reading
    rules = infer_output_rules(reference.graph_model)
    if any(rule.is_quantized for rule in rules.values()):
        return ""  # Operator cases are written so that no value is near a step.
    derived = replace(case, has_derived_tolerance=True, outputs=rules)
    answer = ExactAnswer(Reference(derived, content))
    comparison = answer.compare(outputs)
    reason = comparison.unverified_reason
    if comparison.differences:
        return ""
    is_faint = reason is UnverifiedReason.BELOW_NOISE_FLOOR or (
        reason is UnverifiedReason.NOISE and answer.is_dominated_by_rounding(outputs)
    )
    if reason and not is_faint:
        return ""
    if answer.compare([data.outputs or [] for data in content.data_sets]).differences:
        message = f"It gives the exact answer, by {REFERENCE_NAME}, and {oracle_name} does not."
        return message if oracle_name else ""
    return _FAINT_MESSAGE if is_faint else _ROUNDING_MESSAGE
