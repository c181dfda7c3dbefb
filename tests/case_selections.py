"""Options that select small sets of node cases."""

from support import select_node_cases

NODE_SAMPLE = ["--suite", "node", "--include", "^test_(a[b-r]|d[e-f])"]
SIX_CASES = select_node_cases(
    "test_abs", "test_acos", "test_acosh", "test_add", "test_asin", "test_atan"
)
MIXED_CASES = select_node_cases(
    "test_abs", "test_averagepool_1d_dilations_same_lower", "test_adam", "test_training_dropout"
)
MIXED_OUTCOMES = {
    "test_abs": "pass",
    "test_averagepool_1d_dilations_same_lower": "mismatch",
    "test_adam": "unsupported",
    "test_training_dropout": "unverified",
}
