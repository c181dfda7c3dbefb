import onnx.parser

from onnx_matrix.cases.case import OperatorUsage
from onnx_matrix.cases.metadata import read_metadata


def read_usages(text):
    header = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
    return read_metadata(onnx.parser.parse_model(header + text)).usages


def test_types_follow_through_casts_constants_and_subgraphs():
    usages = read_usages("""g (float[2] x, bool c) => (float16[1] y) {
        h = Cast<to = 10>(x)
        i = Constant<value_ints = [0]>()
        s = Shape(h)
        n = Neg(s)
        y = If(c) <then_branch = a () => (float16[1] t) { t = Gather(h, i) },
                   else_branch = b () => (float16[1] e) { e = Gather(h, n) }>
    }""")
    assert usages["Cast"] == OperatorUsage(("T1=float32 T2=float16",))
    assert usages["Neg"] == OperatorUsage(("T=int64",))
    assert usages["Gather"] == OperatorUsage(("T=float16 Tind=int64",))


def test_attributes_at_their_default_are_left_out():
    usages = read_usages("""g (float[1,1,4] x) => (float[1,1,N] y) {
        y = AveragePool<kernel_shape = [2], strides = [1], dilations = [2], ceil_mode = 1,
                        count_include_pad = 0, auto_pad = "VALID">(x)
    }""")
    assert usages["AveragePool"].attributes == ("auto_pad=VALID", "ceil_mode=1", "dilations")


def test_local_function_is_no_operator():
    usages = read_usages("""g (float[2] x) => (float[2] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""")
    assert usages == {"Add": OperatorUsage()}
