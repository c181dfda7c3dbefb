"""Completes stored inputs that hold only a tokenizer's output, as a generation loop would."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import RequestedSize
from onnx_matrix.cases.content import Array, BrokenCaseError
from onnx_matrix.cases.decoders.calls import Call
from onnx_matrix.cases.decoders.config import read_config
from onnx_matrix.cases.decoders.encoders import DecoderFiles
from onnx_matrix.cases.decoders.exact_inputs import compute_greedy_tokens
from onnx_matrix.cases.decoders.interface import (
    Decoder,
    NoDecoderError,
    Role,
    Size,
    describe_decoder,
    find_role,
    has_tokens_and_cache,
)
from onnx_matrix.cases.decoders.modes import MIN_CACHE_LENGTH, Mode, check_prompt_length
from onnx_matrix.cases.decoders.sequences import SequenceValues, build_sequence, compute_positions
from onnx_matrix.protocol.call_state import StateLinks
from onnx_matrix.protocol.model_backend import get_required_inputs

_MODE = "a stored prompt"


class PromptCompleter:
    """Derives inputs of `model` from its tokens. `shapes` may give the sizes of its cache."""

    def __init__(
        self,
        model: onnx.ModelProto,
        files: DecoderFiles,
        shapes: Mapping[str, Sequence[RequestedSize]],
    ) -> None:
        self._model, self._files, self._shapes = model, files, shapes

    def complete_inputs(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], Call | None]:
        """Return `stored` with each input that follows from it, and its call if it is a decoder's.

        The values of `stored` have their declared types and ranks. Raise BrokenCaseError if they
        are no valid prompt.
        """
        roles = {name: find_role(name, {}) for name in stored}
        names = [name for name, role in roles.items() if role in (Role.TOKENS, Role.EMBEDDINGS)]
        if not names or np.ndim(stored[names[0]]) < 2:
            return dict(stored), None
        batch_size, length = stored[names[0]].shape[:2]
        if not batch_size * length:
            raise BrokenCaseError(f'input "{names[0]}" has no tokens')
        mask = next((stored[name] != 0 for name in stored if roles[name] is Role.MASK), None)
        if has_tokens_and_cache(self._model.graph):
            return self._complete_call(stored, mask, Mode(_MODE, (length,), batch_size))
        mask = _resolve_mask(mask, (batch_size, length))
        defaults = {
            Role.MASK: mask,
            Role.POSITIONS: compute_positions(mask),
            Role.ZEROS: np.zeros_like(mask),
        }
        derived = {
            value.name: defaults[role].astype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
            for value in get_required_inputs(self._model.graph)
            if (role := find_role(value.name, {})) in defaults
            and (element_type := value.type.tensor_type.elem_type)
        }
        return derived | dict(stored), None

    def _complete_call(
        self, stored: Mapping[str, Any], mask: Array | None, mode: Mode
    ) -> tuple[dict[str, Any], Call | None]:
        """Return the inputs and the call of the prompt `mode`, on any cache that `stored` has."""
        decoder = self._decoder
        sizes = {
            size: stored[item.name].shape[axis]
            for item in decoder.inputs
            if item.name in stored
            for axis, size in enumerate(item.dims)
        }
        mode = mode._replace(cache_length=sizes.get(Size.PAST, 0))
        # Only the first call of a sequence needs no cache, and no call can do without its source.
        stored_roles = {Role.SOURCE}
        if mode.cache_length or not decoder.takes_prompts:
            stored_roles |= {Role.CACHE, Role.SOURCE_CACHE}
        if any(x.role in stored_roles and x.name not in stored for x in decoder.inputs):
            return dict(stored), None
        check_prompt_length(decoder, mode.total_length)
        mask = _resolve_mask(mask, (mode.batch_size, mode.total_length))
        if not mode.cache_length:
            if decoder.has_packed_cache and (mask[:, 1:] > mask[:, :-1]).any():
                raise BrokenCaseError(
                    "its mask has padding before a token, and GroupQueryAttention takes padding "
                    'only on the right. Tokenize with padding_side="right".'
                )
            if self._rejects_empty_cache:
                raise BrokenCaseError(
                    "it has no cache, and the model rejects an empty one. Store a cache too."
                )
        values = SequenceValues(0, (0, 0), sizes.get(Size.SOURCE, 0), mask=mask)
        (data,) = build_sequence(decoder, mode, values)
        assert data.call
        derived = {
            item.name: np.ones_like(value) if item.role is Role.SOURCE_MASK else value
            for item, value in zip(decoder.inputs, data.inputs, strict=True)
        }
        return derived | dict(stored), replace(data.call, links=StateLinks(), first_token=None)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        """The model as a decoder. Raise BrokenCaseError if it is none."""
        sizes = {name: x[0] for name, x in self._shapes.items() if x and isinstance(x[0], int)}
        try:
            return describe_decoder(self._model, read_config(self._files.find_file), sizes)
        except NoDecoderError as error:
            raise BrokenCaseError(f"it lacks inputs that cannot be derived: {error}") from error

    @functools.cached_property
    def _rejects_empty_cache(self) -> bool:
        """Whether the reference computes the model only on a cache that is not empty."""
        decoder = self._decoder
        values = SequenceValues(0, (0, 0))
        if decoder.source_length:
            values = values._replace(source_length=decoder.source_length)

        def can_compute(cache_length: int) -> bool:
            mode = Mode(_MODE, (2, 1), decoder.batch_size or 1, cache_length)
            return bool(compute_greedy_tokens(self._files.paths, decoder, mode, values))

        return not can_compute(0) and can_compute(MIN_CACHE_LENGTH)


def _resolve_mask(mask: Array | None, shape: tuple[int, int]) -> Array:
    """Return `mask`, or by default one without padding. Raise BrokenCaseError unless of `shape`."""
    if mask is not None and mask.shape != shape:
        raise BrokenCaseError(
            f"its mask has the shape {list(mask.shape)}, and its tokens need {list(shape)}"
        )
    return np.ones(shape, bool) if mask is None else mask
