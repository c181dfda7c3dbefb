"""Input beyond a limit is refused with a message that gives the limit."""

import onnx
from onnx import helper
from sample_models import make_model, write_files


def make_nested_ifs(depth):
    """Return a model with `depth` nested If nodes.

    The graph is built in place, since protobuf cannot copy one beyond its nesting limit.
    """
    proto = make_model("(bool c, float[2] x) => (float[2] y0) {}")
    graph = proto.graph
    for level in range(depth):
        else_branch = onnx.parser.parse_graph(
            f"e () => (float[2] z{level}) {{ z{level} = Abs(x) }}"
        )
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g.CopyFrom(
            else_branch
        )
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.output.append(helper.make_tensor_value_info(f"y{level + 1}", 1, [2]))
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return proto


def make_function_chain(length, last_call="Neg", call_count=1):
    """Return a model with `length` local functions, each calling the next `call_count` times.

    The last function calls `last_call`.
    """
    header = '<domain: "f", opset_import: ["" : 17, "f" : 1]>'
    callees = [*(f"f.F{index}" for index in range(1, length)), last_call]
    body = "y = {0}(x)" if call_count == 1 else "t = {0}(x) y = {0}(t)"
    functions = "\n".join(
        f"{header} F{index} (x) => (y) {{ {body.format(callee)} }}"
        for index, callee in enumerate(callees)
    )
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17, "f" : 1]> g (float[2] x) => (float[2] y)'
        f"{{ t = Cast<to = 1>(x) y = f.F0(t) }}\n{functions}"
    )


def test_models_beyond_a_limit_are_invalid(project):
    large = make_nested_ifs(40)
    large.graph.initializer.add(name="w", data_type=2, dims=[5 << 20], raw_data=bytes(5 << 20))
    refused = {
        "ifs": (make_nested_ifs(32), "31 levels of subgraphs"),
        "large-ifs": (large, "31 levels of subgraphs"),
        "recursive": (make_function_chain(2, "f.F0"), "recursive"),
        "chain": (make_function_chain(101), "limit of 100 nested calls"),
        "doubling": (make_function_chain(40, call_count=2), "limit of 1,000,000 nodes"),
        "huge": (make_model("(float[65536, 65536] x) => (float y) { y = Neg(x) }"), "268,435,456"),
    }
    accepted = {"31-ifs": make_nested_ifs(31), "100-calls": make_function_chain(100)}
    protos = accepted | {name: proto for name, (proto, _) in refused.items()}
    write_files(
        project, {f"{name}.onnx": proto.SerializeToString() for name, proto in protos.items()}
    )
    messages = {name: message for name, (_, message) in refused.items()}
    project.write("onnxtxt.onnxtxt", "g (" + "seq(" * 10**5)
    project.write("textproto.textproto", "ir_version: 8 graph {" + "node { attribute { g {" * 10**3)
    project.write(
        "json.json", '{"irVersion": 8, "graph":' + '{"node": [{"attribute": [{"g":' * 10**5
    )
    messages |= dict.fromkeys(["onnxtxt", "textproto", "json"], "limit of 100 levels")
    with (project.directory / "sparse.onnx").open("wb") as file:
        file.truncate(2**31)
    messages["sparse"] = "limit of 2 GB"
    project("run", "ort-cpu", "--cases=.", "-n1", status=1)
    assert project.read_outcomes() == dict.fromkeys(messages, "invalid") | dict.fromkeys(
        accepted, "pass"
    )
    results = project.read_results()
    for name, message in messages.items():
        assert message in results[name]["message"]


def test_huge_shape_is_refused(project):
    output = project("list", "cases", "--cases=.", f"--shape=x=0,{10**20}", status=2).text
    assert "limit of 268,435,456" in output
