"""Relates an encoder's file to its decoder's, and limits the inputs of an expensive encoder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_matrix.cases.case import OmissionReason
from onnx_matrix.cases.content import DescribedInputs
from onnx_matrix.cases.decoders.config import FindFile

_DECODER_STEM = re.compile(r"decoder(?:_with_past)?(_model)?(?:_merged)?")
_DECODER_SUFFIXES = ("_merged", "")
# One row of Whisper's encoder has 240,000 elements, and costs as much as all calls of its decoder.
_MAX_REPEATED_ELEMENTS = 1 << 17


class DecoderFiles(NamedTuple):
    """Where a model is that may be a decoder or its encoder."""

    name: str  # Of its own file, before any conversion.
    paths: Sequence[Path]  # The model and its external data, as they can be read.
    find_file: FindFile


def get_encoder_name(decoder_name: str) -> str:
    """Return the name that exporters give the encoder's file, for the decoder `decoder_name`."""
    return _DECODER_STEM.sub(r"encoder\1", decoder_name)


def limit_encoder_inputs(generated: DescribedInputs, files: DecoderFiles) -> DescribedInputs:
    """Return only the smallest `generated` data set, if it is large and for an encoder."""
    if "encoder" not in files.name or len(generated.data_sets) < 2:
        return generated
    sizes = [sum(map(np.size, data.inputs)) for data in generated.data_sets]
    decoder_names = (
        re.sub(r"encoder(_model)?", rf"decoder\1{suffix}", files.name)
        for suffix in _DECODER_SUFFIXES
    )
    if min(sizes) <= _MAX_REPEATED_ELEMENTS or not any(map(files.find_file, decoder_names)):
        return generated
    smallest = sizes.index(min(sizes))
    omitted = [index for index in range(len(sizes)) if index != smallest]
    return DescribedInputs(
        [generated.data_sets[smallest]],
        f"the smallest of {generated.description}",
        generated.coverage.omit_data_sets(omitted, OmissionReason.BUDGET),
    )
