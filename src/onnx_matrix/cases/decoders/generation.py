"""Generates the data sets of a decoder: a sequence of calls for each mode."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.case import (
    InputCoverage,
    Omission,
    OmissionReason,
    OutputRule,
    RequestedSize,
)
from onnx_matrix.cases.content import DataSet, DescribedInputs
from onnx_matrix.cases.decoders.config import read_config
from onnx_matrix.cases.decoders.encoders import DecoderFiles, get_encoder_name
from onnx_matrix.cases.decoders.exact_inputs import compute_encoder_outputs, compute_greedy_tokens
from onnx_matrix.cases.decoders.interface import (
    Decoder,
    NoDecoderError,
    Role,
    Size,
    describe_decoder,
)
from onnx_matrix.cases.decoders.modes import LONG_CONTEXT, Mode, choose_modes
from onnx_matrix.cases.decoders.sequences import (
    SHORT_SOURCE_LENGTH,
    SequenceValues,
    build_sequence,
)
from onnx_matrix.cases.output_rules import infer_output_rules

type _Ranges = Mapping[str, tuple[float, float]]
_COARSE_CONTEXT = f"{LONG_CONTEXT} (its arithmetic is too coarse for a random cache)"


def generate_decoder_calls(
    model: onnx.ModelProto,
    files: DecoderFiles,
    shapes: Mapping[str, Sequence[RequestedSize]],
    ranges: _Ranges,
) -> DescribedInputs:
    """Return the data sets of the decoder `model`, with the modes that they cover and omit.

    Raise NoDecoderError if it is none, or if `shapes` or `ranges` ask for single calls.
    """
    sizes = {
        name: shape[0] for name, shape in shapes.items() if shape and isinstance(shape[0], int)
    }
    if name := next((name for name in shapes if name not in sizes), None):
        raise NoDecoderError(f'a range of sizes is given for "{name}"')
    decoder = describe_decoder(model, read_config(files.find_file), sizes)
    roles = {item.name: item.role for item in decoder.inputs}
    fixed_names = [*shapes, *(name for name in ranges if roles.get(name) is not Role.TOKENS)]
    if name := next(filter(roles.__contains__, fixed_names), None):
        raise NoDecoderError(f'a shape or a range is given for its input "{name}"')
    model_bytes = sum(path.stat().st_size for path in files.paths)
    source_length = decoder.source_length or SHORT_SOURCE_LENGTH
    values = SequenceValues(0, _choose_token_range(decoder, ranges), source_length)
    first_values = _add_source(decoder, files, values)
    modes, omitted = choose_modes(decoder, model_bytes)
    if ranges.keys().isdisjoint(roles):  # Greedy tokens could leave a requested range.
        first_values = _add_greedy_tokens(decoder, files, modes[0], first_values)
        if not first_values.forced_tokens and decoder.takes_prompts:
            # A traced model may fail only on an empty cache, as in a Reshape to -1.
            alternative = choose_modes(decoder, model_bytes, takes_empty_cache=False)
            first_values = _add_greedy_tokens(decoder, files, alternative[0][0], first_values)
            modes, omitted = alternative if first_values.forced_tokens else (modes, omitted)
    if decoder.has_role(Role.SOURCE) and not first_values.encoder_outputs:
        omitted.append("its encoder's output (no encoder beside it gives one)")
    if not first_values.forced_tokens:
        omitted.append("greedy tokens (random ones replace them)")
    first_mode = modes[0]._replace(is_greedy=bool(first_values.forced_tokens))
    data_sets = build_sequence(decoder, first_mode, first_values)
    for index, mode in enumerate(modes[1:], 1):
        if mode.name == LONG_CONTEXT and not has_fine_arithmetic(infer_output_rules(model)):
            omitted.append(_COARSE_CONTEXT)
            continue
        seed = len(modes) if mode.has_shared_text else index
        data_sets += build_sequence(decoder, mode, values._replace(seed=seed))
    data_sets = [x._replace(allowed=find_allowed_values(model, x.inputs, None)) for x in data_sets]
    return _describe_calls(decoder, data_sets, omitted)


def has_fine_arithmetic(rules: Mapping[str, OutputRule]) -> bool:
    """Return whether no output in `rules` depends on a quantization or on a 16-bit float.

    A trained model is unstable on a long random cache. Coarse rounding then changes its outputs by
    jumps, which a few samples do not show, so a correct backend could mismatch.
    """
    return all(rule.precision == "float32" and not rule.is_quantized for rule in rules.values())


def omit_long_context(data_sets: list[DataSet], coverage: InputCoverage) -> DescribedInputs:
    """Return a decoder's generated `data_sets` and their `coverage` without the long context."""
    indices = [index for index, mode in enumerate(coverage.modes) if mode == LONG_CONTEXT]
    coverage = replace(
        coverage.omit_data_sets(indices, OmissionReason.MODE),
        omissions=(*coverage.omissions, Omission(_COARSE_CONTEXT, OmissionReason.MODE)),
    )
    remaining = [data for index, data in enumerate(data_sets) if index not in indices]
    return DescribedInputs(remaining, _describe_modes(coverage.modes), coverage)


def _describe_modes(modes: Sequence[str]) -> str:
    """Return the description of the calls that have `modes`, one for each."""
    return f"{len(modes)} calls of a decoder: {', '.join(dict.fromkeys(modes))}"


def _describe_calls(
    decoder: Decoder, data_sets: list[DataSet], omitted: list[str]
) -> DescribedInputs:
    """Return `data_sets` with their coverage, which names the `omitted` modes."""
    calls = [data.call for data in data_sets if data.call]
    modes = tuple(call.mode for call in calls)
    tokens = {
        item.name: np.concatenate([data.inputs[index].ravel() for data in data_sets])
        for index, item in enumerate(decoder.inputs)
        if item.role is Role.TOKENS
    }
    coverage = InputCoverage(
        shapes={
            item.name: tuple(x.name.lower() if isinstance(x, Size) else x for x in item.dims)
            for item in decoder.inputs
        },
        sizes=tuple({"batch": x.batch_size, "new": x.length, "past": x.start} for x in calls),
        ranges={name: (int(values.min()), int(values.max())) for name, values in tokens.items()},
        omissions=tuple(Omission(subject, OmissionReason.MODE) for subject in omitted),
        modes=modes,
    )
    return DescribedInputs(data_sets, _describe_modes(modes), coverage)


def _choose_token_range(decoder: Decoder, ranges: _Ranges) -> tuple[int, int]:
    """Return the lowest and the highest token. Raise NoDecoderError if they are unknown."""
    for item in (item for item in decoder.inputs if item.role is Role.TOKENS):
        if bounds := ranges.get(item.name):
            return math.ceil(min(bounds)), max(math.ceil(min(bounds)), math.floor(max(bounds)))
        if not decoder.config.vocabulary_size:
            raise NoDecoderError(f"its vocabulary is unknown. Give it with --range {item.name}=0:N")
    return 0, max(0, decoder.config.vocabulary_size - 1)


def _add_source(decoder: Decoder, files: DecoderFiles, values: SequenceValues) -> SequenceValues:
    """Return `values` with the output of the decoder's encoder, or else with that one's length."""
    name = decoder.config.encoder_file or get_encoder_name(files.name)
    path = name != files.name and decoder.has_role(Role.SOURCE) and files.find_file(name)
    if path and (outputs := compute_encoder_outputs(path, decoder)):
        (source,) = outputs.values()
        return values._replace(source_length=source.shape[1], encoder_outputs=outputs)
    length = decoder.source_length or decoder.config.source_length or values.source_length
    return values._replace(source_length=length)


def _add_greedy_tokens(
    decoder: Decoder, files: DecoderFiles, mode: Mode, values: SequenceValues
) -> SequenceValues:
    """Return `values` with the tokens that greedy generation gives in `mode`, if they are known."""
    return values._replace(forced_tokens=compute_greedy_tokens(files.paths, decoder, mode, values))
