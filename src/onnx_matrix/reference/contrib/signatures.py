"""The schemas of the operators of com.microsoft that generated graphs may hold.

A signature has the inputs, "->", the outputs, and then after ";" the attributes. A parameter is
a type constraint, with ":" and the ranks that it may have, and "?" if it is optional or "*" if it
is variadic. A required attribute ends in "!". Forms that have no error bound are left out.
"""

import re

import ml_dtypes
import numpy as np

from ..registry import VENDOR_SCHEMAS, Parameter, Schema

_FLOAT8_NAMES = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
# The parameters that share a constraint have one dtype, but for those that are named "any".
_CONSTRAINTS = {
    "H": "float32 float16",
    "T": "float32 float16 bfloat16",
    "M": "float32 float16 bfloat16",
    "D": "float32 float16 bfloat16 float64",
    "R": "float32 float64",
    "N": "float32 float64 int64",
    "F": "float32",
    "Q": "int8 uint8",
    "W": "int8 uint8",
    "L": "int8 uint8 int16 uint16 int4 uint4",
    "K": "int8 uint8 int16 uint16 int4 uint4 int32",
    "G": f"uint8 int4 uint4 float4_e2m1fn {_FLOAT8_NAMES}",
    "Z": "uint8 float32 float16",
    "U": "uint8",
    "S": "int16",
    "I": "int32",
    "J": "int64",
    "X": "int32 int64",
    "B": "bool",
    "any": "float32 int8 uint8",
}
_QLINEAR_UNARY = "Q F:0 Q:0? F:0 Q:0? -> Q"
_QLINEAR_POOL = "Q:345 F:0 Q:0 F:0 Q:0 -> Q; channels_last"
_MATMUL = "D:234 D:234 -> D; alpha transA transB"
_ATTENTION = "num_heads! scale unidirectional"
_SIGNATURES = {
    "Gelu": "D -> D",
    "BiasGelu": "D:12345 D:1 -> D",
    "FastGelu": "T:12345 T:1? -> T",
    "QuickGelu": "D -> D; alpha",
    "ScaledSiLU": "T M:0? -> T; alpha",
    "GatedAdd": "T:12345 T:12345 T:12345 -> T",
    "LinearAttentionGate": "T:3 F:1 F:1 T:3? -> T T?",
    "FusedMatMul": f"{_MATMUL} transBatchA transBatchB",
    "TransposeMatMul": _MATMUL,
    "FusedGemm": "H:2 H:2 H:012? -> H; activation! activation_alpha activation_beta alpha beta "
    "transA transB",
    "FusedConv": "H:345 H:345 H:1? H:345? -> H; activation activation_params auto_pad dilations "
    "group kernel_shape pads strides",
    "SkipLayerNormalization": "T:23 T:23 T:1 T:1? T:1? -> T F? F? T?; epsilon",
    "SkipSimplifiedLayerNormalization": "T:23 T:23 T:1 T:1? -> T F? F? T?; epsilon",
    "EmbedLayerNormalization": "I:2 I:2? H:2 H:2 H:2? H:1 H:1 I:2? I:2? -> H I H?; epsilon",
    "GatedRMSNorm": "T:1234 T:1 T:1234 -> T; activation epsilon",
    "BranchwiseRMSNorm": "T:234 M:12? -> T; epsilon num_branches",
    "HyperConnectionPreMix": "T:234 M:1234 -> T; num_branches reduction_scale",
    "HyperConnectionPostMix": "T:234 T:123 M:1234 M:234? -> T; num_branches",
    "RotaryEmbedding": "T:34 J:12 T:2 T:2 -> T; interleaved num_heads rotary_embedding_dim",
    "Attention": f"T:3 T:2 T:1 I:123? T:5? T:4? -> T T?; {_ATTENTION} qkv_hidden_sizes",
    "QAttention": f"Q:3 W:2 H:1 H:0 H:01 I:12? Q:0? W:01? H:5? -> H H?; {_ATTENTION}",
    "MultiHeadAttention": f"H:3 H:34 H:34 H:1? I:123? H:4? H:4? H:4? -> H H? H?; {_ATTENTION}",
    "GroupQueryAttention": "T:3 T:3? T:3? T:4? T:4? I:1 I:01 T:2? T:2? J:2? T:4? T:1? -> T T T; "
    "num_heads! kv_num_heads! scale softcap local_window_size do_rotary rotary_interleaved "
    "smooth_softmax",
    "MatMulNBits": "T:123 U:3 T:12 Z:12? I:1? T:1? -> T; K! N! block_size! bits! accuracy_level",
    "GatherBlockQuantized": "G:23 X T:23 G:23? -> T; bits block_size! gather_axis quantize_axis",
    "MatMulIntegerToFloat": "Q:23 W:2 H:01 H:01 Q:01? W:01? H:1? -> H",
    "DynamicQuantizeMatMul": "F:23 W:2 F:01 W:01? F:1? -> F",
    "QGemm": "Q:2 F:0 Q:0 W:2 F:01 W:01 I:12? F:0? Q:0? -> any; alpha transA transB",
    "QuantizeLinear": "H H:01 L:01 -> L; axis",
    "DequantizeLinear": "K H:01 K:01? -> H; axis",
    "QLinearAdd": "Q F:0 Q:0? Q F:0 Q:0? F:0 Q:0? -> Q",
    "QLinearMul": "Q F:0 Q:0? Q F:0 Q:0? F:0 Q:0? -> Q",
    "QLinearSigmoid": _QLINEAR_UNARY,
    "QLinearLeakyRelu": f"{_QLINEAR_UNARY}; alpha",
    "QLinearSoftmax": "Q F:0 Q:0? F:0 Q:0 -> Q; axis opset!",
    "QLinearGlobalAveragePool": _QLINEAR_POOL,
    "QLinearAveragePool": f"{_QLINEAR_POOL} auto_pad ceil_mode count_include_pad kernel_shape! "
    "pads strides",
    "QLinearConcat": "F:0 Q:0 any* -> Q; axis!",
    "QLinearWhere": "B Q F:0 Q:0 Q F:0 Q:0 F:0 Q:0 -> Q",
    "MatMulInteger16": "S:23 S:23 -> I",
    "CDist": "R:2 R:2 -> R; metric!",
    "ExpandDims": "N I:0 -> N",
    "UnfoldTensor": "N -> N; dim size! step",
    "GatherND": "N X:123 -> N",
    "Trilu": "N:2345 J:0? -> N; upper",
    "Range": "N:0 N:0 N:0? -> N",
    "GridSample": "H:4 H:4 -> H; align_corners mode padding_mode",
}


def _parse_parameter(text: str) -> Parameter:
    """Return the Parameter that `text` describes, such as "T:23?"."""
    match = re.fullmatch(r"([A-Za-z]+):?(\d*)([?*]?)", text)
    assert match
    constraint, ranks, option = match.groups()
    return Parameter(
        name="",
        constraint="" if constraint == "any" else constraint,
        types=frozenset(
            np.dtype(getattr(ml_dtypes, name, name)) for name in _CONSTRAINTS[constraint].split()
        ),
        is_optional=option == "?",
        is_variadic=option == "*",
        kinds=frozenset(["tensor"]),
        ranks=frozenset(map(int, ranks)),
    )


def _parse_signature(signature: str) -> Schema:
    """Return the Schema that `signature` describes."""
    parameters, _, attributes = signature.partition(";")
    inputs, outputs = (tuple(map(_parse_parameter, x.split())) for x in parameters.split("->"))
    return Schema(1, inputs, outputs, {x.rstrip("!"): x.endswith("!") for x in attributes.split()})


VENDOR_SCHEMAS.update(
    {f"com.microsoft.{op}": _parse_signature(signature) for op, signature in _SIGNATURES.items()}
)
