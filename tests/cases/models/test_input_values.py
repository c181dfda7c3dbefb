"""The values of generated inputs: masks, token types, strings, maps and sequences."""

import numpy as np
from sample_models import generate_inputs, make_weighted_model

ENCODER_GRAPHS = {
    "labels": """(string[n] x) => (float[n] y) { y = ai.onnx.ml.LabelEncoder<
        keys_strings = ["red", "green"], values_floats = [1.0, 2.0]>(x) }""",
    "categories": """(string[n] x) => (int64[n] y) { y = ai.onnx.ml.CategoryMapper<
        cats_strings = ["red", "green"], cats_int64s = [4, 5]>(x) }""",
    "columns": """(string[n, 2] x) => (float[n, 5] y) <int64 first = {0}, int64 second = {1}> {
        a = Gather<axis = 1>(x, first) b = Gather<axis = 1>(x, second)
        c = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "green"], zeros = 0>(a)
        d = ai.onnx.ml.OneHotEncoder<cats_strings = ["s", "m", "l"], zeros = 0>(b)
        y = Concat<axis = 1>(c, d) }""",
    "years": """(int64[n] x) => (float[n, 2] y) {
        y = ai.onnx.ml.OneHotEncoder<cats_int64s = [1999, 2024], zeros = 0>(x) }""",
    "bigrams": """(string[n, m] x) => (float[n, 2] y) { y = TfIdfVectorizer<mode = "TF",
        min_gram_length = 2, max_gram_length = 2, max_skip_count = 0, ngram_counts = [0, 0],
        ngram_indexes = [0, 1], pool_strings = ["new", "york", "los", "angeles"]>(x) }""",
    "map": """(map(string, float) x) => (float[1, 4] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c", "d"]>(x) }""",
    "sequence": "(seq(float[n, 2]) x) => (float[m, 2] y) { y = ConcatFromSequence<axis = 0>(x) }",
    "no-shape": "(float[] x) => (float[] y) { y = MatMul(x, w) }",
    "no-shape-image": "(float[] x) => (float[] y) { y = Conv(x, kernel) }",
}


def test_inputs_that_are_no_plain_numbers_give_verified_outputs(project):
    for name, graph in ENCODER_GRAPHS.items():
        model = make_weighted_model(graph, w=(5, 3), kernel=(2, 3, 3, 3))
        project.write(f"tree/{name}.onnx", model.SerializeToString())
    project("run", "ort-cpu", "--cases=tree", status=0)
    assert project.read_outcomes() == dict.fromkeys(ENCODER_GRAPHS, "pass")


def test_encoder_that_accepts_unknown_strings_gets_some():
    input_sets = generate_inputs(make_weighted_model(ENCODER_GRAPHS["labels"])).input_sets
    words = np.concatenate([x for (x,) in input_sets])
    assert 0.8 < np.isin(words, ["red", "green"]).mean() < 1


def test_tokenized_strings_hold_several_known_words():
    model = make_weighted_model("""(string[n] x) => (float y) { t, n = StringSplit(x)
        y = TfIdfVectorizer<pool_strings = ["new", "york"]>(t) }""")
    assert any("new york" in text for text in generate_inputs(model).input_sets[0][0])


def test_masks_and_token_types_are_those_of_a_tokenizer():
    model = make_weighted_model(
        """(int64[b, s] token_type_ids, int64[b, s] attention_mask) => (float y)
        { y = Gather(types, token_type_ids) }""",
        types=(2, 4),
    )
    for types, mask in generate_inputs(model).input_sets:
        assert mask[0].all() and mask[:, 0].all() and (np.diff(mask) <= 0).all()
        assert not types[:, 0].any() and not types[mask == 0].any()
        assert (np.diff(types)[mask[:, 1:] == 1] >= 0).all()
        assert types[0, -1] == (mask.shape[1] > 1)


def test_mask_of_one_fixed_row_is_both_full_and_padded():
    model = make_weighted_model("(int64[1, 16] mask) => (int64[1, 16] y) { y = Neg(mask) }")
    assert {bool(mask.all()) for (mask,) in generate_inputs(model).input_sets} == {True, False}
