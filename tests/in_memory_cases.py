"""Cases that need no files, for tests that call the scheduler directly."""

import itertools

import numpy as np
from sample_models import A, B, make_model

from onnx_matrix.cases.case import Case, Cost, InMemorySource
from onnx_matrix.cases.content import CaseData, DataSet


def generate_cases(generated_indices):
    """Yield small cases without end, and append each index to `generated_indices`.

    The expected output of the case with index 3 is wrong.
    """
    model_bytes = make_model().SerializeToString()
    for index in itertools.count():
        generated_indices.append(index)
        content = CaseData(
            model_bytes, ["y"], [DataSet([A, B], [B - A + np.float32(index == 3)], {})]
        )
        yield Case(id=str(index), suite="", source=InMemorySource(content), cost=Cost.SMALL)
