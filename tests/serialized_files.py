"""The bytes of array files, archives and models, for tests to write."""

import io
import tarfile
import zipfile

import numpy as np
import onnx
from sample_models import make_model

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def make_npz(**arrays):
    """Return the bytes of an .npz file of `arrays`."""
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def make_npy(array):
    """Return the bytes of an .npy file of `array`."""
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def make_tar(files):
    """Return the bytes of a .tar.gz archive of `files`, a dict from name to content."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def make_zip(files):
    """Return the bytes of a .zip archive of `files`, a dict from name to content."""
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def make_external_data_model(location):
    """Return a serialized model that adds a weight, which is stored in the file `location`."""
    proto = make_model("(float[2] x) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }")
    weight = proto.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "length": "8"}.items():
        weight.external_data.add(key=key, value=value)
    return proto.SerializeToString()


def make_old_model(graph, opset=13):
    """Return `graph` as a serialized model with IR version 7, which old runtimes can load."""
    proto = make_model(graph)
    proto.ir_version, proto.opset_import[0].version = 7, opset
    return proto.SerializeToString()
