"""Models with the layers of `make_quantized_network` in the body of a Loop, Scan or SequenceMap."""

import onnx
from sample_failures import make_quantized_network

_SIGNATURE = "(float[n, 32] start, int64 count) => (float[m, 32] end)"
_CONDITION = "keep = Identity(go)"
# The nodes of the main graph. LAYERS computes `y` from `x`.
_GRAPHS = {
    "loop": f"""end = Loop(count, "", start) <body = body(int64 i, bool go, float[n, 32] x)
        => (bool keep, float[n, 32] y) {{ {_CONDITION} LAYERS }}>""",
    # It has no state, runs backwards, and its scan output has another axis.
    "scan": """shape = Constant<value = int64[3] {-1, 8, 32}>() steps = Reshape(start, shape)
        all = Scan(steps) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            scan_output_directions = [1], body = body(float[8, 32] x) => (float[8, 32] y)
            { LAYERS }>
        end = Flatten<axis = 2>(all)""",
    # Its state is a float tensor, in which errors accumulate.
    "recurrent": """shape = Constant<value = int64[3] {-1, 8, 32}>() steps = Reshape(start, shape)
        zeros = Constant<value = int64[2] {8, 32}>() initial = ConstantOfShape(zeros)
        end = Scan(initial, steps) <num_scan_inputs = 1,
            body = body(float[8, 32] state, float[8, 32] step) => (float[8, 32] next)
            { x = Add(state, step) LAYERS sum = Add(state, y) next = Tanh(sum) }>""",
    # Its tensors double in each iteration.
    "growing": f"""end = Loop(count, "", start) <body = body(int64 i, bool go, float[?, 32] x)
        => (bool keep, float[?, 32] next) {{ {_CONDITION}
            LAYERS next = Concat<axis = 0>(x, y) }}>""",
    # The inner Loop runs 0, 1, 2, ... times.
    "nested": f"""end = Loop(count, "", start) <body = outer(int64 j, bool on, float[n, 32] u)
        => (bool still, float[n, 32] v) {{ still = Identity(on)
            v = Loop(j, "", u) <body = body(int64 i, bool go, float[n, 32] x)
                => (bool keep, float[n, 32] y) {{ {_CONDITION} LAYERS }}> }}>""",
    # Only its second iteration has the layers.
    "branch": f"""end = Loop(count, "", start) <body = body(int64 i, bool go, float[n, 32] x)
        => (bool keep, float[n, 32] next) {{ {_CONDITION}
            one = Constant<value = int64 {{1}}>() is_second = Equal(i, one)
            next = If(is_second) <then_branch = layers() => (float[n, 32] y) {{ LAYERS }},
                else_branch = other() => (float[n, 32] r0) {{ r0 = Neg(x) }}> }}>""",
    # Both bodies have the same names.
    "twins": f"""middle = Loop(count, "", start) <body = first(int64 i, bool go, float[n, 32] x)
            => (bool keep, float[n, 32] y) {{ {_CONDITION} LAYERS }}>
        end = Loop(count, "", middle) <body = second(int64 i, bool go, float[n, 32] x)
            => (bool keep, float[n, 32] y) {{ {_CONDITION} LAYERS }}>""",
    # Its stream would be a ragged scan output.
    "ragged scan": """shape = Constant<value = int64[3] {-1, 8, 32}>() steps = Reshape(start, shape)
        yes = Constant<value = bool {1}>()
        last, all = Scan(yes, steps) <num_scan_inputs = 1,
            body = body(bool on, float[8, 32] x) => (bool off, float[8, 32] next) { off = Not(on)
                next = If(on) <then_branch = layers() => (float[8, 32] y) { LAYERS },
                    else_branch = other() => (float[8, 32] z0) { z0 = Neg(x) }> }>
        end = Flatten<axis = 2>(all)""",
    "sequence": """sizes = Constant<value = int64 {24}>() parts = SplitToSequence(start, sizes)
        mapped = SequenceMap(parts) <body = body(float[?, 32] x) => (float[?, 32] y) { LAYERS }>
        end = ConcatFromSequence<axis = 0>(mapped)""",
}
LOOP_KINDS = [kind for kind in _GRAPHS if kind != "ragged scan"]


def make_quantized_loop(kind, layer_count=12):
    """Return the model of `kind`, which is a key of _GRAPHS. `count` is a Loop's trip count."""
    network = make_quantized_network(layer_count)
    layers = " ".join(map(onnx.printer.to_text, network.graph.node))
    graph = onnx.parser.parse_graph(
        f"g {_SIGNATURE} {{ {_GRAPHS[kind]} }}".replace("LAYERS", layers)
    )
    graph.initializer.extend(network.graph.initializer)
    network.graph.CopyFrom(graph)
    return network
