"""A runtime of four operators, with a bug that no official case reaches."""

import numpy as np
from onnx import numpy_helper

KERNELS = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": lambda x: np.trunc(x) if x.dtype == np.float64 else np.floor(x),
    "Neg": np.negative,
}


class Session:
    def __init__(self, model):
        self.graph = model.graph
        for node in self.graph.node:
            if node.op_type not in KERNELS:
                raise NotImplementedError(node.op_type)

    def run(self, inputs):
        values = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        values.update(zip([x.name for x in self.graph.input if x.name not in values], inputs))
        for node in self.graph.node:
            values[node.output[0]] = np.asarray(KERNELS[node.op_type](values[node.input[0]]))
        return [values[output.name] for output in self.graph.output]
