"""Operator generators for RNN, GRU and LSTM."""

from typing import Any

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import INT32


@register_generator("RNN GRU LSTM")
def _generate_recurrent(builder: Builder, op: str) -> None:
    """Add an RNN, GRU or LSTM node with random optional inputs and activations."""
    gate_count, activation_count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    sequence_length, batch_size, input_size, hidden_size = (
        builder.draw_int(1, 3) for _ in range(4)
    )
    direction, layout = (
        builder.choose(None, "reverse", "bidirectional"),
        builder.draw_optional(1, 0.15 * (builder.opset >= 14)),
    )
    direction_count, dtype = 1 + (direction == "bidirectional"), builder.draw_dtype(op)

    def make_weights(*shape: int, is_optional: bool = True) -> Value | None:
        """Create random weights of `shape`; if `is_optional`, return None half of the time."""
        return (
            None
            if is_optional and builder.draw_bool(0.5)
            else builder.make_random_value(shape, dtype, "unit", 0.7)
        )

    x = builder.make_random_value(
        [*(sequence_length, batch_size)[:: -1 if layout else 1], input_size], dtype, "unit", 0.05
    )
    sequence_lens = builder.draw_optional(
        [
            builder.choose(sequence_length, builder.draw_int(1, sequence_length))
            for _ in range(batch_size)
        ],
        0.4,
    )
    initial_states = [
        make_weights(*(direction_count, batch_size)[:: -1 if layout else 1], hidden_size)
        for _ in range(1 + (op == "LSTM"))
    ]
    inputs = [
        *(
            make_weights(direction_count, gate_count * hidden_size, size, is_optional=False)
            for size in (input_size, hidden_size)
        ),
        *(
            make_weights(direction_count, 2 * gate_count * hidden_size),
            builder.make_value(sequence_lens, INT32, 0.3) if sequence_lens else None,
            *initial_states,
        ),
        make_weights(direction_count, 3 * hidden_size) if op == "LSTM" else None,
    ]
    attributes: dict[str, Any] = {
        "hidden_size": hidden_size,
        "direction": direction,
        "layout": layout,
    }
    if builder.draw_bool(0.2):
        attributes["activations"] = [
            builder.choose("Tanh", "Sigmoid", "Relu", "Softsign", "Softplus")
            for _ in range(activation_count * direction_count)
        ]
    elif builder.draw_bool(0.15):
        activation = builder.choose("LeakyRelu", "HardSigmoid", "Elu")
        alphas = [
            builder.choose(0.25, 0.5, 0.125) for _ in range(activation_count * direction_count)
        ]
        attributes |= {"activations": [activation] * len(alphas), "activation_alpha": alphas}
        attributes["activation_beta"] = alphas[::-1] if activation == "HardSigmoid" else None
    outputs = [
        min(sequence_lens or [sequence_length]) == sequence_length and builder.draw_bool(0.8),
        True,
        True,
    ][: 1 + len(initial_states)]
    builder.add_node(op, x, *inputs, outputs=outputs, **attributes)
