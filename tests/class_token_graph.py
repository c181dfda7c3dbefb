"""A graph that mixes shape arithmetic with computation, as a transformer's class token does."""

CLASS_TOKEN_GRAPH = """(float[n, 4] x) => (float[n, 4] y)
    <float[1, 4] token = {1, 2, 3, 4}, int64 less = {-1}> {
    [size] s = Shape(x) [rank] r = Shape(s) [ones] o = ConstantOfShape<value = int64[1] {1}>(r)
    [minus] m = Mul(o, less) [same] e = Equal(s, m) [pick] w = Where(e, o, s)
    [grow] t = Expand(token, w) [scale] y = Mul(t, x) }"""
