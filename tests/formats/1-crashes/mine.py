"""A backend that aborts on Neg, and otherwise reads from a null pointer."""

import ctypes
import os


def prepare(model, device):
    if model.graph.node[0].op_type == "Neg":
        print("Check failed: rank < 3 in /build/src/neg.cc:17", flush=True)
        os.abort()
    ctypes.string_at(0)
