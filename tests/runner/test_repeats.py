"""Tests of calling a prepared model repeatedly, and of combining the calls into one result."""

import pytest
from sample_models import make_model, write_tanh_models
from support import FAKES_DIRECTORY, configure_faulty_ort


@pytest.mark.slow
def test_intermittent_mismatch_on_several_threads_is_reported_as_a_race(project):
    project.write(
        "racy.py",
        f"""import sys
sys.path.append({str(FAKES_DIRECTORY)!r})
from misbehaving import Correct

class Racy(Correct):
    threads = 1
    @classmethod
    def set_threads(cls, count): cls.threads = count
    @classmethod
    def prepare(cls, model, device="CPU"):
        rep, calls = Correct.prepare(model), []
        run = rep.run
        is_wrong_call = lambda: calls.append(0) or (len(calls) % 7 == 0 and cls.threads > 1)
        rep.run = lambda x: [run(x)[0] + is_wrong_call()]
        return rep
""",
    )
    project("run", "racy.py:Racy", "--suite=edges", "--include=Transpose_large", status=1)
    (line,) = project.read_results().values()
    assert [line[key] for key in ("outcome", "threads", "runs", "wrong_runs")] == [
        "flaky",
        4,
        10,
        1,
    ]
    assert "wrong in 1 of 10 runs on 4 threads: a race" in line["message"] and "after" not in line


def test_mismatch_on_a_later_call_is_flaky(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "y * 1.001 if call > 2 else y"})
    project("run", "subject", "--cases=models", status=1)
    # The first run over the four generated data sets has a third call already.
    assert project.read_outcomes() == {
        "stored": "flaky",
        "inputs": "flaky",
        "generated": "mismatch",
    }


def test_large_actual_input_enables_the_repeats_that_detect_races(project):
    write_tanh_models(project, row_count=4096)
    configure_faulty_ort(project, subject={"output": "y * (threads < 4 or call % 17 > 0)"})
    project.write("models/generated/data.json", '{"shapes": {"n": 4096}}')
    project("run", "subject", "--cases=models", status=1)
    assert all(result["is_race"] for result in project.read_results().values())


def test_error_on_a_later_call_is_an_error_even_with_generated_inputs(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "y if call < 3 else 1 / 0"})
    project("run", "subject", "--cases=models", "--include=stored|inputs", status=1)
    assert set(project.read_outcomes().values()) == {"error"}
    configure_faulty_ort(project, subject={"output": "y if call < 6 else 1 / 0"})
    project("run", "subject", "--cases=models", "--include=generated", status=1)
    assert project.read_outcomes()["generated"] == "error"


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("np.random.default_rng(y.size).normal(size=y.shape)", "those of the first call"),
        ("np.random.default_rng(call).normal(size=40)[: y.size]", "those of the output a"),
    ],
)
def test_unseeded_draws_must_differ_between_calls_and_nodes(project, output, message):
    size = 41 if "first call" in message else 40
    nodes = f"a = RandomNormalLike(x) b = RandomNormal<shape = [{size}]>()"
    graph = f"(float[40] x) => (float[40] a, float[{size}] b) {{ {nodes} }}"
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    configure_faulty_ort(project, subject={"output": output})
    project("run", "ort-cpu", "--cases=m", status=0)
    assert message in project("run", "subject", "--cases=m", status=1).text


def test_rare_random_value_is_not_reported_as_a_race(project):
    nodes = "u = RandomUniformLike(x) t = Constant<value_float = 0.999999>() y = Less(u, t)"
    graph = f"(float[1] x) => (bool[1] y) {{ {nodes} }}"
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    configure_faulty_ort(project, subject={"output": "y ^ (call == 2)"})
    project("run", "subject", "--cases=m", "--against=ort-cpu", status=0)
    assert set(project.read_outcomes().values()) == {"unverified"}
