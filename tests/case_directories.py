"""Helpers that write directories of models and data for `--cases`."""

from sample_models import A, B, make_case_files, make_model, write_files
from serialized_files import make_npz

MODEL_BYTES, Y = make_model().SerializeToString(), B - A
SINGLE_MODEL_FILES = {"model.onnx": MODEL_BYTES}
TWO_MODEL_FILES = {"a.onnx": MODEL_BYTES, "b.onnx": MODEL_BYTES}


def make_data_set(directory, y=Y):
    """Return the files of one data set in `directory`, whose expected output is `y`."""
    files = make_case_files(data_directory=directory, y=y)
    del files["model.onnx"]
    return files


def write_tree(project, directories):
    """Write each entry of `directories`, a dict of files, to its own directory under `tree/`."""
    for directory, files in directories.items():
        write_files(
            project, {f"tree/{directory}/{name}": content for name, content in files.items()}
        )


def write_and_stat_tree(project, files):
    """Write `files` under `tree/`, and return the modification time of each path there."""
    write_files(project, {f"tree/{name}": content for name, content in files.items()})
    return {path: path.stat().st_mtime_ns for path in (project.directory / "tree").rglob("*")}


def write_case(project, directory, graph, **arrays):
    """Write `graph` as a model in `directory`, with `arrays`, if any, as its data set."""
    project.write(f"{directory}/model.onnx", make_model(graph).SerializeToString())
    if arrays:
        project.write(f"{directory}/data.npz", make_npz(**arrays))
