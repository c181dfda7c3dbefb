"""The ONNX Runtime adapter's selection of an execution provider."""


def test_unavailable_provider_stops_run(project):
    project.configure_backend("ort-cpu", options={"provider": "CUDAExecutionProvider"})
    assert "has no CUDAExecutionProvider" in project("run", "ort-cpu", status=3).text
