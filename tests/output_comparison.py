"""Functions that compare outputs in this process, for the tests of the comparison rules."""

import numpy as np
import onnx.parser

from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.case import Case, OutputRule
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.comparison.noise_estimation import Quantization
from onnx_matrix.comparison.outputs import compare_outputs, derive_noise
from onnx_matrix.protocol import wire
from onnx_matrix.runner.classifier import classify_comparison

DEFAULT_CASE = Case(id="", suite="")


def compare_data_set(actual, data_set, output_names):
    """Return the comparison of the outputs `actual` with those that `data_set` expects."""
    return compare_outputs([actual], DEFAULT_CASE, CaseData(b"", output_names, [data_set]))


def compare_value(actual, expected):
    """Return the outcome of one output, after a round trip through the wire format."""
    actual = wire.decode(wire.encode({}, [actual]))[1]
    return classify_comparison(compare_data_set(actual, DataSet([], [expected], {}), ["y"]))


def compare_graph_outputs(graph, inputs, expected, actual):
    """Return the outcome of the outputs `actual`, allowing what `graph` leaves unspecified."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 22]> g {graph}')
    data_set = DataSet(inputs, expected, find_allowed_values(model, inputs, expected))
    return classify_comparison(
        compare_data_set(actual, data_set, [output.name for output in model.graph.output])
    )


def make_float32(*values):
    """Return `values` as a float32 vector."""
    return np.array(values, np.float32)


def get_model_outcome(*args, **options):
    """Return the outcome of `compare_model_output` with these arguments."""
    return classify_comparison(compare_model_output(*args, **options))


def compare_model_output(
    actual, expected, samples=None, quantization=Quantization.NONE, inputs=(), **rule_fields
):
    """Return the comparison of one output of a model, whose exact value is `expected`.

    `samples` are that output with rounding simulated; without them the noise is assumed.
    `rule_fields` are those of its OutputRule.
    """
    case = Case(
        id="", suite="", has_derived_tolerance=True, outputs={"y": OutputRule(**rule_fields)}
    )
    data = DataSet(list(inputs), [expected], {})
    if samples is not None:
        rows = [[sample.astype(expected.dtype)] for sample in samples]
        data = data._replace(noise=derive_noise(case, ["y"], data, rows, [quantization]))
    return compare_outputs([[actual.astype(expected.dtype)]], case, CaseData(b"", ["y"], [data]))
