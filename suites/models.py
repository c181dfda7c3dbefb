"""The suite of the user's models, which `--cases` selects."""

from onnx_matrix.cases.case import MODELS_SUITE, Corpus
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import Suite


def load_models(selection: Selection) -> Corpus:
    """Return the models of `selection`. The search is imported late, since most runs have none."""
    from onnx_matrix.cases.models.discovery import find_models

    return find_models(selection)


SUITES = [Suite(MODELS_SUITE, load_models)]
