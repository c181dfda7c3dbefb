"""The code that calls an adapter from repro.py, for a backend that has no `script`."""

import re
from collections.abc import Iterable
from pathlib import Path

import onnx_matrix
from onnx_matrix.backends.backend import Backend
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.files import find_imported_files

_CODE_DIRECTORY = "project"
_BUILT_IN_ADAPTERS = DEFAULTS_DIRECTORY / "adapters"  # A project's adapter may import them.
# An adapter's inline script metadata, which may hold the backend's secrets.
_SCRIPT_HEADER = re.compile(rb"(?ms)# /// script[ \t\r]*$.*?^# ///[ \t\r]*$")
# The modules that repro.py needs to call a command or a transform.
_COMMAND_MODULES = (
    "worker/command.py",
    "worker/transform.py",
    *(f"protocol/{name}.py" for name in ("data_files", "frames", "messages")),
)
_ADAPTER_MODULES = ("worker/adapter.py", "worker/input_shapes.py", "protocol/model_backend.py")


def read_package_files(names: Iterable[str]) -> dict[str, bytes]:
    """Return the modules `names` of onnx-matrix, by their paths in the package `harness`."""
    package = Path(onnx_matrix.__file__).parent
    return {f"harness/{name}": (package / name).read_bytes() for name in names}


def make_harness(backend: Backend, case_id: str, inputs: str) -> tuple[str, str, dict[str, bytes]]:
    """Return the code that prepares `model` as the worker does, and the code that runs it.

    The latter sets `outputs` from the expression `inputs`. The third item has the files that both
    import from the working directory, by relative path.
    """
    extra_modules = _COMMAND_MODULES if backend.command or backend.transform else ()
    files = read_package_files([*_ADAPTER_MODULES, *extra_modules])
    arguments = f"{backend.device!r}, **{backend.public_options!r}"
    lines, model = ["from harness.worker.adapter import import_target, load_backend"], "model"
    lines.append(f"sys.path += [START_DIRECTORY, os.path.abspath({_CODE_DIRECTORY!r})]")
    if backend.command:
        argv = [backend.secrets.redact(word) for word in backend.command]
        command = f"Command({argv!r}, {backend.files!r}, {backend.long_lived}, ())"
        lines.append("from harness.worker.command import Command, CommandBackend")
        lines.append(f"backend = CommandBackend({command}, tempfile.mkdtemp())")
    else:
        lines.append(f"backend = load_backend({_collect_code(files, backend.adapter)!r})")
        lines += ['if hasattr(backend, "describe"):', f"    backend.describe({arguments})"]
    if backend.set_up:
        lines.append(f"import_target({_collect_code(files, backend.set_up)!r})({case_id!r})")
    if backend.transform:
        function = f"import_target({_collect_code(files, backend.transform)!r})"
        lines.append("from harness.worker.transform import TransformedModel")
        lines.append(f"transformed = TransformedModel({function}, model)")
        model = "transformed.model"
    lines += [
        "from harness.worker.input_shapes import prepare_model",
        f"device, options = {backend.device!r}, {backend.public_options!r}",
        f"prepare = lambda **shapes: backend.prepare({model}, device, **options, **shapes)",
        f"prepared = prepare_model(backend, prepare, {model}, device, options)",
    ]
    run_code = f"outputs = prepared.run({inputs})"
    if backend.transform:
        call = f"prepared.run(transformed.select_inputs({inputs}))"
        run_code = f"outputs = transformed.reorder_outputs({call})"
    return "\n".join(lines), run_code, files


def _collect_code(contents: dict[str, bytes], target: str) -> str:
    """Add the project's files that `target` imports to `contents`, and return its new name.

    They keep their names, by which they may import each other. In a subdirectory at the end of
    `sys.path`, as in the worker, a file that is named after a runtime does not shadow it.
    """
    location, separator, attribute = target.partition(":")
    if location.endswith(".py"):
        source = Path(location)
        root, files = source.parent, find_imported_files(source, _BUILT_IN_ADAPTERS)
        target = f"{_CODE_DIRECTORY}/{source.name}{separator}{attribute}"
    else:
        root, name = Path.cwd(), location.partition(".")[0]
        files = sorted(root.glob(f"{name}/**/*.py"))
        module = root.joinpath(*location.split("."))
        for file in filter(Path.is_file, [module.with_suffix(".py"), module / "__init__.py"]):
            files += find_imported_files(file, root, _BUILT_IN_ADAPTERS)
    for file in dict.fromkeys(files):
        base = _BUILT_IN_ADAPTERS if file.parent == _BUILT_IN_ADAPTERS else root
        name = f"{_CODE_DIRECTORY}/{file.relative_to(base).as_posix()}"
        contents.setdefault(name, _SCRIPT_HEADER.sub(b"", file.read_bytes()))
    return target
