"""Lists the models of the `judge` section, and builds each one into its own cache entry."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from onnx_matrix.system.cache import build_once, get_cache_directory
from onnx_matrix.system.environments import ensure_environment

_BUILD_REQUIREMENTS = [
    *("torch==2.16.0", "torchvision==0.29.2", "timm==1.1.0", "transformers==5.27.1", "sympy"),
    *("onnx==1.24.0", "onnxruntime==1.32.0", "scikit-learn==1.9.1", "skl2onnx==1.20.0"),
    *("rapidocr-onnxruntime==1.4.4", "silero-vad==6.3", "magika==1.0.3"),
    *("onnxruntime-genai==0.18.0", "onnx-ir==1.1.0"),
]


class Model(NamedTuple):
    """The properties of one model. judge_models.py has its builder."""

    source: str = ""  # The name of the model that it is converted from.
    is_held_out: bool = False  # Whether it must not be used to develop the comparison.
    is_quantized: bool = False
    is_small: bool = False  # Whether it also runs on 200 data sets.
    revision: int = 1  # Part of the cache key. Increment it when the builder's result changes.


MODELS = {
    "wine-forest": Model(is_small=True),
    "silero-vad": Model(is_small=True),
    "magika": Model(),
    "ocr-classifier": Model(is_small=True),
    "ocr-detector": Model(),
    "ocr-recogniser": Model(),
    "minilm": Model(),
    "minilm-fp16": Model("minilm"),
    "minilm-fused": Model("minilm"),
    "minilm-int8": Model(is_quantized=True),
    "minilm-int4": Model("minilm", is_quantized=True),
    "resnet18": Model(),
    "resnet18-qdq": Model("resnet18", is_quantized=True),
    "resnet18-qoperator": Model("resnet18", is_quantized=True),
    "mobilenet": Model(),
    "mobilenet-qoperator": Model("mobilenet", is_quantized=True),
    "smollm2": Model(),
    "smollm2-int4": Model(is_quantized=True),
    "wine-mlp": Model(is_held_out=True, is_small=True),
    "resnet18-fp16": Model("resnet18", is_held_out=True),
    "mobilenet-qdq": Model("mobilenet", is_held_out=True, is_quantized=True),
    "whisper-encoder": Model(is_held_out=True),
    "sentiment": Model(is_held_out=True),
    "sentiment-int8": Model("sentiment", is_held_out=True, is_quantized=True),
    "sentiment-int4": Model("sentiment", is_held_out=True, is_quantized=True),
    "distilgpt2": Model(is_held_out=True),
    "piper": Model(is_held_out=True),
}


def ensure_model(name: str) -> Path:
    """Return the directory with model.onnx and inputs.npz of the model `name`, built if needed."""
    model = MODELS[name]

    def build_model(entry: Path) -> None:
        source_arguments = [ensure_model(model.source)] if model.source else []
        python = ensure_environment("the benchmark's models", _BUILD_REQUIREMENTS)
        print(f"Building the model {name} (once)", file=sys.stderr)
        script = Path(__file__).with_name("judge_models.py")
        # httpcore2 2.19 overflows on a timeout of 25 days or more.
        timeout = min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 60)), 24 * 3600)
        process = subprocess.run(
            [python, script, name, entry / name, *source_arguments],
            cwd=entry,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_ETAG_TIMEOUT": str(timeout)},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            sys.exit(f"building {name} exited with {process.returncode}:\n{process.stderr[-3000:]}")

    entry = get_cache_directory() / "downloads" / f"judge-{name}-{model.revision}"
    return build_once(entry, build_model) / name
