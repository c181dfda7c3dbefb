"""Orders the differences of a sequence of calls, so that the most telling one is first."""

from collections.abc import Sequence

from msgspec.structs import replace

from onnx_matrix.cases.content import CaseData
from onnx_matrix.records.result import Difference


def order_by_call(differences: Sequence[Difference], content: CaseData) -> tuple[Difference, ...]:
    """Return `differences` with their calls' labels: first the results, and then the states.

    Each part is in the order of the calls, since a wrong state makes all later calls wrong.
    """
    calls = [data.call for data in content.data_sets]
    state_indices = {index for call in calls if call for index, _ in call.links.kept_outputs}
    names = content.output_names
    ranks = {names[index]: 2 for index in state_indices} | {
        names[call.logits]: 0 for call in calls if call and call.logits is not None
    }
    labelled = [
        replace(item, call=call.label) if (call := calls[item.data_set]) else item
        for item in differences
    ]
    return tuple(sorted(labelled, key=lambda item: (ranks.get(item.output, 1), item.data_set)))
