"""Limits on the size and nesting of input. docs/reference/models.md states each."""

MAX_GENERATED_ELEMENTS = 2**28  # In all inputs of one generated data set.
MAX_RANK = 64  # numpy's limit.
MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit for one serialized message.
MAX_TEXT_MODEL_BYTES = 2**28
MAX_MESSAGE_DEPTH = 100  # protobuf's default, with which every runtime parses a model.
MAX_SUBGRAPH_DEPTH = 31  # A subgraph takes three levels of messages, and a shape six.
MAX_FUNCTION_DEPTH = 100  # The limit of onnx's checker.
MAX_INLINED_NODES = 1_000_000
MAX_ARCHIVE_DEPTH = 100
MAX_TOML_DEPTH = 32
