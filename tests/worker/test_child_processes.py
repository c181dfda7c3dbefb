"""Detection of the death of an adapter's child process."""

from support import FAKES_DIRECTORY, select_node_cases


def test_death_of_adapter_child_process_fails_one_case(project):
    project.write(
        "parent.py",
        f"""import subprocess, sys
sys.path.append({str(FAKES_DIRECTORY)!r})
import misbehaving
child = subprocess.Popen(["sleep", "100"])

def prepare(model, device):
    if model.graph.node[0].op_type == "Abs":
        child.kill(), child.wait()
    if child.poll():
        raise RuntimeError("the server is gone")
    return misbehaving.Correct.prepare(model)
""",
    )
    project(
        "run",
        "parent.py",
        *select_node_cases("test_abs", "test_add", "test_neg", "test_relu"),
        "-n1",
        status=1,
    )
    assert sorted(project.read_outcomes().values()) == ["error", "pass", "pass", "pass"]
