"""Usage: `nnsmith_loop.py SECONDS SEED DIRECTORY` fuzzes ONNX Runtime with NNSmith.

It runs in NNSmith's environment, and prints a JSON list of the graph count, the mean node count
and the CPU seconds, excluding start-up.
"""

import functools
import json
import logging
import sys
import time
from pathlib import Path

import nnsmith
import onnx
import torch
from nnsmith.cli.fuzz import FuzzingLoop
from omegaconf import OmegaConf

# NNSmith requires the TorchScript exporter, and a private function of the onnx of 2023.
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
onnx._serialize = lambda model: model if isinstance(model, bytes) else model.SerializeToString()  # type: ignore[attr-defined]
logging.disable()

seconds, seed, output_directory = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
overrides = {
    "model": {"type": "onnx"},
    "backend": {"type": "onnxruntime"},
    "mgen": {"max_nodes": 5},  # The default, which exports to about 9 ONNX nodes.
    "fuzz": {"time": seconds, "seed": seed, "root": output_directory},
}
loop = FuzzingLoop(
    OmegaConf.merge(OmegaConf.load(Path(nnsmith.__file__).parent / "config/main.yaml"), overrides)
)
node_counts, validate = list[int](), loop.validate_and_report


def count_nodes_and_validate(case: object) -> object:
    """Record the number of non-constant nodes in `case`, and pass it to NNSmith's validation."""
    graph = case.model.native_model.graph  # type: ignore[attr-defined]
    node_counts.append(sum(node.op_type != "Constant" for node in graph.node))
    return validate(case)


loop.validate_and_report, start_time = count_nodes_and_validate, time.process_time()
loop.run()
print(
    json.dumps(
        [len(node_counts), sum(node_counts) / len(node_counts), time.process_time() - start_time]
    )
)
