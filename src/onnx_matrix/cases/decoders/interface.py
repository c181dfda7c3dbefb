"""Recognises a decoder, and describes what each of its inputs means."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import onnx

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.decoders.config import DecoderConfig
from onnx_matrix.cases.decoders.graph_sizes import find_graph_sizes
from onnx_matrix.cases.decoders.state_pairs import CACHE_NAME, find_state_pairs
from onnx_matrix.cases.graphs import iterate_all_nodes
from onnx_matrix.protocol.model_backend import get_required_inputs


class Role(Enum):
    """What an input of a decoder holds."""

    TOKENS = auto()
    EMBEDDINGS = auto()
    MASK = auto()
    POSITIONS = auto()
    CACHE_POSITIONS = auto()
    PAST_LENGTH = auto()
    CACHE_BRANCH = auto()  # Whether the call has a cache, in a merged model.
    ZEROS = auto()
    SOURCE = auto()  # The encoder's output.
    SOURCE_MASK = auto()
    CACHE = auto()
    SOURCE_CACHE = auto()  # The keys or values of cross-attention, which only the prompt computes.


class Size(Enum):
    """A dimension whose size depends on the call."""

    BATCH = auto()
    NEW = auto()
    PAST = auto()
    TOTAL = auto()
    SOURCE = auto()


# The pattern of each role's name, and its last dimensions. Any earlier ones have fixed sizes.
_ROLES: dict[Role, tuple[str, tuple[Size | None, ...]]] = {
    Role.TOKENS: (r"(decoder_)?input_ids|(token_)?ids|tokens|idx", (Size.BATCH, Size.NEW)),
    Role.EMBEDDINGS: (r"(decoder_)?inputs?_embeds", (Size.BATCH, Size.NEW, None)),
    Role.MASK: (r"(decoder_)?(attention_|attn_)?mask", (Size.BATCH, Size.TOTAL)),
    Role.POSITIONS: (r"position_ids|positions", (Size.BATCH, Size.NEW)),
    Role.CACHE_POSITIONS: (r"cache_position|input_pos", (Size.NEW,)),
    Role.PAST_LENGTH: (r"past_seq(uence)?_len(gth)?", ()),
    Role.CACHE_BRANCH: (r"use_cache_branch", ()),
    Role.ZEROS: (r"token_type_ids", (Size.BATCH, Size.NEW)),
    Role.SOURCE: (r"encoder_(hidden_states|outputs?)", (Size.BATCH, Size.SOURCE, None)),
    Role.SOURCE_MASK: (r"encoder_attention_mask", (Size.BATCH, Size.SOURCE)),
}
_SOURCE_CACHE_NAME = re.compile(r"(?i)encoder|cross")
_LENGTH_NAME = re.compile(r"(?i)seq|len|past|time|token")


class NoDecoderError(Exception):
    """The model has a cache, but cannot be run as a decoder. The message says why."""


class DecoderInput(NamedTuple):
    """One required input of a decoder."""

    name: str
    role: Role
    dtype: Any
    dims: tuple[int | Size, ...]
    output_index: int | None = None  # Of its next value, if it is a cache.


class Decoder(NamedTuple):
    """The inputs and the limits of a decoder. A size of 0 is unknown, or is not fixed."""

    inputs: list[DecoderInput]
    token_outputs: list[int]  # The outputs that have a row for each new token.
    logits: int | None
    config: DecoderConfig
    batch_size: int
    prompt_length: int  # As `--shape` requests it.
    source_length: int
    takes_prompts: bool  # Otherwise it takes one token at a time.
    # Whether the valid slots of its cache come first, as for GroupQueryAttention.
    has_packed_cache: bool

    def has_role(self, *roles: Role) -> bool:
        return any(item.role in roles for item in self.inputs)


def has_tokens_and_cache(graph: onnx.GraphProto) -> bool:
    """Return whether the inputs of `graph` suggest a decoder, with no look at its configuration."""
    names = [value.name for value in get_required_inputs(graph)]
    caches = [name for name in names if CACHE_NAME.search(name) or "state" in name.casefold()]
    return any(not find_role(name, {}) for name in caches) and (
        any(find_role(name, {}) in (Role.TOKENS, Role.EMBEDDINGS) for name in names)
        or any(re.search(r"(?i)past_key|past[._]\d", name) for name in caches)
    )


def describe_decoder(
    model: onnx.ModelProto, config: DecoderConfig, sizes: Mapping[str, int]
) -> Decoder:
    """Return the decoder `model`, with the requested `sizes` of its named dimensions.

    Raise NoDecoderError if it is none, and BrokenCaseError if the size of its cache is unknown.
    """
    graph, values = model.graph, get_required_inputs(model.graph)
    pairs = find_state_pairs(graph, config.names)
    roles = [find_role(value.name, config.names) for value in values]
    if Role.TOKENS not in roles and Role.EMBEDDINGS not in roles:
        raise NoDecoderError("no input is named like input_ids")
    if not pairs:
        raise NoDecoderError("no output matches its cache")
    tokens = values[roles.index(Role.TOKENS if Role.TOKENS in roles else Role.EMBEDDINGS)]
    positions = values[roles.index(Role.POSITIONS)].name if Role.POSITIONS in roles else ""
    config = find_graph_sizes(model, config, tokens.name, positions)
    inputs, requested = [], dict[Size, int]()
    for index, (value, role) in enumerate(zip(values, roles, strict=True)):
        dims = value.type.tensor_type.shape.dim
        is_cache = index in pairs or CACHE_NAME.search(value.name)
        if not role and is_cache and _SOURCE_CACHE_NAME.search(value.name):
            role = Role.SOURCE_CACHE
        elif not role and index in pairs:
            role = Role.CACHE
        if not role or not (element_type := value.type.tensor_type.elem_type):
            raise NoDecoderError(f'the meaning of its input "{value.name}" is unknown')
        output_index = None if role in _ROLES else pairs.get(index)
        if role in _ROLES:
            layout = _get_layout(value, role, config, sizes)
        else:
            output = None if output_index is None else graph.output[output_index]
            layout = _get_cache_layout(value, role, output, tokens, config, sizes)
        for dim, size in zip(dims, layout, strict=True):
            if isinstance(size, Size) and (fixed := sizes.get(dim.dim_param, dim.dim_value)) > 0:
                requested[size] = fixed
            if size in (Size.PAST, Size.TOTAL) and (size in requested or dim.dim_param in sizes):
                raise NoDecoderError(f'the length of its input "{value.name}" is fixed')
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        inputs.append(DecoderInput(value.name, role, dtype, layout, output_index))
    if (fixed_length := tokens.type.tensor_type.shape.dim[1].dim_value) > 1:
        raise NoDecoderError(f"it takes exactly {fixed_length} tokens")
    other_outputs = {
        index: value for index, value in enumerate(graph.output) if index not in pairs.values()
    }
    logits = _find_logits(other_outputs, config)
    logits_dims = [] if logits is None else graph.output[logits].type.tensor_type.shape.dim[-1:]
    vocabulary_sizes = [config.vocabulary_size, *(dim.dim_value for dim in logits_dims)]
    has_source_cache = any(item.role is Role.SOURCE_CACHE for item in inputs)
    return Decoder(
        inputs,
        [i for i, x in other_outputs.items() if len(x.type.tensor_type.shape.dim) in (0, 3)],
        logits,
        config._replace(vocabulary_size=min((n for n in vocabulary_sizes if n > 0), default=0)),
        requested.get(Size.BATCH, 0),
        requested.get(Size.NEW, 0) * (fixed_length != 1),
        requested.get(Size.SOURCE, 0),
        # optimum's decoder_with_past_model.onnx is traced for one token, whatever it declares.
        fixed_length != 1 and not (has_source_cache and Role.SOURCE not in roles),
        any(node.op_type == "GroupQueryAttention" for node in iterate_all_nodes(model)),
    )


def find_role(name: str, configured_names: Mapping[str, str]) -> Role | None:
    """Return the role of the input `name`, unless it is a cache. `configured_names` rename it."""
    name = next((key for key, value in configured_names.items() if value == name), name)
    return next((role for role, (text, _) in _ROLES.items() if re.fullmatch(text, name)), None)


def _find_logits(outputs: Mapping[int, onnx.ValueInfoProto], config: DecoderConfig) -> int | None:
    """Return the index of the logits among `outputs`, by their name or else by their width."""
    matches = [i for i, x in outputs.items() if config.names.get("logits", "logits") in x.name] or [
        index
        for index, value in outputs.items()
        for dim in value.type.tensor_type.shape.dim[-1:]
        if 0 < dim.dim_value == config.vocabulary_size
    ]
    return next(iter(matches), None)


def _get_layout(
    value: onnx.ValueInfoProto, role: Role, config: DecoderConfig, sizes: Mapping[str, int]
) -> tuple[int | Size, ...]:
    """Return the dimensions of the input `value`, which has `role` and is no cache."""
    dims, last_dims = value.type.tensor_type.shape.dim, _ROLES[role][1]
    leading_count = len(dims) - len(last_dims)
    if leading_count < 0 or (leading_count and last_dims and role is not Role.POSITIONS):
        raise NoDecoderError(f'its input "{value.name}" has {len(dims)} dimensions')
    return tuple(
        size or _get_fixed_size(value, dim, sizes, config.hidden_size if last_dims else 1)
        for dim, size in zip(dims, (*[None] * leading_count, *last_dims), strict=True)
    )


def _get_cache_layout(
    value: onnx.ValueInfoProto,
    role: Role,
    output: onnx.ValueInfoProto | None,
    tokens: onnx.ValueInfoProto,
    config: DecoderConfig,
    sizes: Mapping[str, int],
) -> tuple[int | Size, ...]:
    """Return the dimensions of the cache `value`, whose next value is `output`."""
    dims = value.type.tensor_type.shape.dim
    if len(dims) < 2 or len(tokens.type.tensor_type.shape.dim) < 2:
        raise NoDecoderError(f'its input "{value.name}" has no batch or no length')
    output_dims = output.type.tensor_type.shape.dim if output else ()
    batch_dim = tokens.type.tensor_type.shape.dim[0]
    batch_axis = next(
        (axis for axis, dim in enumerate(dims[:2]) if dim == batch_dim), int(len(dims) == 5)
    )
    # A length is symbolic, and differs in the output unless nothing is appended.
    free_axes = [i for i, dim in enumerate(dims) if dim.dim_value <= 0 and i != batch_axis]
    length_axis = max(
        free_axes,
        key=lambda axis: (
            axis < len(output_dims) and output_dims[axis].dim_param != dims[axis].dim_param,
            bool(_LENGTH_NAME.search(dims[axis].dim_param)),
            axis == len(dims) - 2,
        ),
        default=None,
    )
    layout: list[int | Size] = []
    for axis, dim in enumerate(dims):
        if axis == batch_axis:
            layout.append(Size.BATCH)
        elif axis == length_axis:
            layout.append(Size.PAST if role is Role.CACHE else Size.SOURCE)
        else:
            default = config.head_size if axis == len(dims) - 1 else config.head_count
            declared = output_dims[axis].dim_value if axis < len(output_dims) else 0
            layout.append(_get_fixed_size(value, dim, sizes, max(0, declared) or default))
    return tuple(layout)


def _get_fixed_size(
    value: onnx.ValueInfoProto, dim: Any, sizes: Mapping[str, int], default: int
) -> int:
    """Return the declared or requested size of `dim` of the input `value`, or else `default`."""
    if size := sizes.get(dim.dim_param) or max(0, dim.dim_value) or default:
        return size
    if not dim.dim_param:
        raise NoDecoderError(f'a dimension of its input "{value.name}" has no name and no size')
    raise BrokenCaseError(
        f'the size of "{dim.dim_param}" in input "{value.name}" is unknown. Put config.json or '
        f"genai_config.json beside the model, or give it with --shape {dim.dim_param}=SIZE."
    )
