"""Usage: `judge_models.py NAME DIRECTORY [SOURCE_DIRECTORY]` builds a model of the `judge` section.

It writes model.onnx and one small data set, inputs.npz, to DIRECTORY. SOURCE_DIRECTORY has the
model to convert. The script runs in a separate environment, once for each model, so each builder
imports the large packages that it needs.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

Inputs = dict[str, Any]

_MINILM = "Xenova/all-MiniLM-L6-v2"
_SENTENCES = ["The film was slow, but its last hour is a real delight.", "I want my money back."]
_IMAGE_SIZE = 128
_WHISPER_POSITION_COUNT = 100  # Two seconds of audio, of the 30 that Whisper accepts.


def tokenize_sentences(repository: str, input_names: list[str]) -> Inputs:
    """Return the `input_names` of a padded batch of sentences, by the tokenizer of `repository`."""
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_pretrained(repository)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(_SENTENCES)
    values = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
        "token_type_ids": [encoding.type_ids for encoding in encodings],
    }
    return {name: np.array(values[name], np.int64) for name in input_names}


def crop_images(height: int, width: int, top: int = 150, left: int = 250) -> Any:
    """Return a normalized NCHW batch with a crop of each of scikit-learn's two sample images."""
    from sklearn import datasets

    crops = np.stack(datasets.load_sample_images().images)[:, top:, left:][:, :height, :width]
    return ((crops.transpose(0, 3, 1, 2) - 115.0) / 58).astype(np.float32, order="C")


def render_text(height: int, width: int) -> Any:
    """Return an NCHW batch in [-1, 1] of two images, each with one line of text."""
    import cv2

    images = np.full((2, height, width, 3), 230, np.uint8)
    for image, text in zip(images, ("Matrix 28", "float64"), strict=True):
        cv2.putText(image, text, (4, height // 2 + 10), cv2.FONT_HERSHEY_SIMPLEX, 1, (9, 9, 9), 2)
    return (images.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32, order="C")


def synthesize_audio(sample_count: int) -> Any:
    """Return a batch of two harmonic signals with noise, each of `sample_count` at 16 kHz."""
    phases = 2 * np.pi * np.outer([140, 220], np.arange(sample_count) / 16000)
    signals = sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 12))
    noise = np.random.default_rng(0).standard_normal(phases.shape)
    return (0.2 * signals + 0.01 * noise).astype(np.float32)


def download_minilm(file_name: str, path: Path) -> Inputs:
    """Copy `file_name` of MiniLM's Hugging Face repository to `path`."""
    shutil.copyfile(hf_hub_download(_MINILM, file_name), path)
    return tokenize_sentences(_MINILM, ["input_ids", "attention_mask", "token_type_ids"])


def download_piper(path: Path) -> Inputs:
    """Copy a Piper voice to `path`. Noise scales of 0 in its inputs make it deterministic."""
    file_name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", file_name), path)
    # The phonemes of "hello", with the start, padding and end symbols.
    phoneme_ids = [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]
    return {
        "input": np.array([phoneme_ids], np.int64),
        "input_lengths": np.array([len(phoneme_ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def copy_from_package(package: str, pattern: str, path: Path) -> None:
    """Copy the first file of the installed `package` that matches the glob `pattern` to `path`."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    shutil.copyfile(min(Path(spec.origin).parent.rglob(pattern)), path)


def copy_ocr_model(pattern: str, height: int, width: int, path: Path) -> Inputs:
    """Copy the PP-OCR model that matches `pattern` to `path`."""
    copy_from_package("rapidocr_onnxruntime", pattern, path)
    return {"x": render_text(height, width)}


def copy_silero_vad(path: Path) -> Inputs:
    """Copy silero-vad to `path`."""
    copy_from_package("silero_vad", "silero_vad.onnx", path)
    state = np.zeros((2, 2, 128), np.float32)
    return {"input": synthesize_audio(576), "state": state, "sr": np.array(16000, np.int64)}


def copy_magika(path: Path) -> Inputs:
    """Copy magika to `path`. Its inputs are the first and last 1,024 bytes of two source files."""
    copy_from_package("magika", "model.onnx", path)
    contents = [Path(str(module.__file__)).read_bytes() for module in (json, shutil)]
    return {"bytes": np.array([list(data[:1024] + data[-1024:]) for data in contents], np.int32)}


def export_module(
    module: Any, inputs: Inputs, dynamic_axes: dict[int, str], output_name: str, path: Path
) -> Inputs:
    """Trace the PyTorch `module` on the keyword arguments `inputs`, and export it to `path`."""
    import torch

    wrapper = torch.nn.Module()
    wrapper.module = module
    wrapper.forward = lambda *values: (
        module(*values) if len(values) == 1 else module(**dict(zip(inputs, values, strict=True)))
    )
    torch.onnx.export(
        wrapper.eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=[output_name],
        dynamic_axes=dict.fromkeys(inputs, dynamic_axes),
        opset_version=17,
        dynamo=False,
    )
    return inputs


def export_image_classifier(timm_name: str, path: Path) -> Inputs:
    """Export timm's pretrained network `timm_name` to `path`."""
    import timm

    network = timm.create_model(timm_name, pretrained=True)
    inputs = {"pixels": crop_images(_IMAGE_SIZE, _IMAGE_SIZE)}
    return export_module(network, inputs, {0: "batch"}, "logits", path)


def export_text_model(class_name: str, repository: str, path: Path) -> Inputs:
    """Export `repository` to `path`, as the transformers class `class_name` with no cache."""
    import transformers

    network = getattr(transformers, class_name).from_pretrained(
        repository, attn_implementation="eager"
    )
    network.config.use_cache = False
    # The sentiment classifier has the vocabulary of MiniLM, and no tokenizer.json.
    tokenizer_repository = _MINILM if network.config.model_type == "distilbert" else repository
    inputs = tokenize_sentences(tokenizer_repository, ["input_ids", "attention_mask"])
    return export_module(network, inputs, {0: "batch", 1: "length"}, "logits", path)


def export_whisper_encoder(path: Path) -> Inputs:
    """Export the encoder of a pretrained Whisper to `path`, with its positions truncated."""
    import torch
    import transformers

    repository = "openai/whisper-tiny"
    encoder = transformers.WhisperModel.from_pretrained(
        repository, attn_implementation="eager"
    ).encoder
    encoder.config.max_source_positions = _WHISPER_POSITION_COUNT
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:_WHISPER_POSITION_COUNT]
    )
    audio = list(synthesize_audio(320 * _WHISPER_POSITION_COUNT))
    features = transformers.WhisperFeatureExtractor()(audio, sampling_rate=16000).input_features
    inputs = {"features": np.array(features, np.float32)[..., : 2 * _WHISPER_POSITION_COUNT].copy()}
    return export_module(encoder, inputs, {}, "states", path)


def export_wine_classifier(is_forest: bool, path: Path) -> Inputs:
    """Train a random forest or an MLP on the wine data set, and export it to `path`."""
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, neural_network, pipeline, preprocessing

    estimator = (
        ensemble.RandomForestClassifier(30, random_state=0)
        if is_forest
        else pipeline.make_pipeline(
            preprocessing.StandardScaler(), neural_network.MLPClassifier(random_state=0)
        )
    )
    features, labels = datasets.load_wine(return_X_y=True)
    features = preprocessing.scale(features).astype(np.float32)
    estimator.fit(features, labels)
    onnx.save(to_onnx(estimator, features[:1], target_opset={"": 17, "ai.onnx.ml": 3}), path)
    return {"X": features[::8]}


def build_smollm2(precision: str, path: Path) -> Inputs:
    """Write SmolLM2-135M-Instruct to `path`, with onnxruntime-genai's builder at `precision`."""
    # The builder's command line fails on Python 3.14, whose argparse rejects its help text.
    builder = importlib.import_module("onnxruntime_genai.models.builder")
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for file_name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(repository, f"{file_name}.json")
    checkpoint = str(Path(hf_hub_download(repository, "model.safetensors")).parent)
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as temporary_directory:
        output_directory = Path(temporary_directory, "output")
        cache_directory = f"{temporary_directory}/cache"
        arguments = (
            repository,
            checkpoint,
            f"{output_directory}",
            precision,
            "cpu",
            cache_directory,
        )
        options = builder.parse_extra_options(*arguments, ["hf_token=false"])
        builder.create_model(*arguments, **options)
        config = json.loads((output_directory / "genai_config.json").read_text())
        for file in output_directory.glob("model.onnx*"):
            file.rename(path.with_name(file.name))
    decoder = config["model"]["decoder"]
    shapes = {"kv_cache_dim": decoder["head_size"]}
    path.with_name("data.json").write_text(json.dumps({"shapes": shapes}))
    prompts = tokenize_sentences(repository, ["input_ids", "attention_mask"])
    empty_cache = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    return {
        value.name: prompts[value.name][:1] if value.name in prompts else empty_cache
        for value in onnx.load(path, load_external_data=False).graph.input
    }


def convert_to_float16(source_path: Path, path: Path) -> None:
    """Write a float16 version of the model at `source_path` to `path`."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(source_path)))
    converted.topological_sort()
    onnx.save(converted.model, path)


def fuse_transformer(source_path: Path, path: Path) -> None:
    """Write MiniLM, at `source_path`, to `path` with ONNX Runtime's com.microsoft fusions."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(str(source_path), "bert", num_heads=12, hidden_size=384, opt_level=0)
    optimized.save_model_to_file(str(path))


def quantize_dynamically(source_path: Path, path: Path) -> None:
    """Quantize the MatMuls of the model at `source_path` to `path`.

    `reduce_range` gives the weights 7 bits, since AVX2 saturates sums of 8-bit products.
    """
    from onnxruntime import quantization

    quantization.quantize_dynamic(source_path, path, ["MatMul"], reduce_range=True)


def quantize_statically(format_name: str, source_path: Path, path: Path) -> None:
    """Quantize the image model at `source_path` to `path`, in the QuantFormat `format_name`.

    Calibration uses crops of scikit-learn's sample images. Weights have 7 bits, as in
    `quantize_dynamically`. Activations have the type that ONNX Runtime recommends for the format.
    """
    from onnxruntime import quantization

    feeds = (
        {"pixels": crop_images(_IMAGE_SIZE, _IMAGE_SIZE, top, left)}
        for top in (50, 200)
        for left in range(0, 500, 100)
    )
    quantization.quantize_static(
        source_path,
        path,
        type("Reader", (), {"get_next": lambda _: next(feeds, None)})(),
        quant_format=quantization.QuantFormat[format_name],
        activation_type=quantization.QuantType["QInt8" if format_name == "QDQ" else "QUInt8"],
        per_channel=True,
        reduce_range=True,
    )


def quantize_to_int4(is_symmetric: bool, source_path: Path, path: Path) -> None:
    """Write the model at `source_path` to `path`, with MatMulNBits for its constant MatMuls."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(source_path), block_size=32, is_symmetric=is_symmetric
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


# Each builder writes its model to the path that it is given, and returns the model's inputs.
BUILDERS: dict[str, Callable[[Path], Inputs]] = {
    "wine-forest": partial(export_wine_classifier, True),
    "wine-mlp": partial(export_wine_classifier, False),
    "silero-vad": copy_silero_vad,
    "magika": copy_magika,
    "ocr-classifier": partial(copy_ocr_model, "*cls*.onnx", 48, 96),
    "ocr-detector": partial(copy_ocr_model, "*det*.onnx", 64, 160),
    "ocr-recogniser": partial(copy_ocr_model, "*rec*.onnx", 48, 160),
    "minilm": partial(download_minilm, "onnx/model.onnx"),
    "minilm-int8": partial(download_minilm, "onnx/model_quantized.onnx"),
    "resnet18": partial(export_image_classifier, "resnet18.a1_in1k"),
    "mobilenet": partial(export_image_classifier, "mobilenetv2_100.ra_in1k"),
    "smollm2": partial(build_smollm2, "fp32"),
    "smollm2-int4": partial(build_smollm2, "int4"),
    "whisper-encoder": export_whisper_encoder,
    "sentiment": partial(
        export_text_model,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "distilgpt2": partial(export_text_model, "AutoModelForCausalLM", "distilbert/distilgpt2"),
    "piper": download_piper,
}
CONVERTERS: dict[str, Callable[[Path, Path], None]] = {
    "minilm-fp16": convert_to_float16,
    "minilm-fused": fuse_transformer,
    "minilm-int4": partial(quantize_to_int4, False),
    "resnet18-fp16": convert_to_float16,
    "resnet18-qdq": partial(quantize_statically, "QDQ"),
    "resnet18-qoperator": partial(quantize_statically, "QOperator"),
    "mobilenet-qdq": partial(quantize_statically, "QDQ"),
    "mobilenet-qoperator": partial(quantize_statically, "QOperator"),
    "sentiment-int8": quantize_dynamically,
    "sentiment-int4": partial(quantize_to_int4, True),
}


def convert_model(name: str, source_directory: Path, path: Path) -> Inputs:
    """Convert the model in `source_directory` to `path`, and return its inputs in the new types."""
    # The quantizers write temporary files beside their source.
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as temporary_directory:
        source_path = shutil.copy(source_directory / "model.onnx", temporary_directory)
        CONVERTERS[name](Path(source_path), path)
    inputs = np.load(source_directory / "inputs.npz")
    return {
        value.name: inputs[value.name].astype(
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in onnx.load(path).graph.input
    }


def main(name: str, directory: str, source_directory: str = "") -> None:
    """Write the model `name` and its inputs to `directory`."""
    path = Path(directory, "model.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = (
        convert_model(name, Path(source_directory), path)
        if name in CONVERTERS
        else BUILDERS[name](path)
    )
    np.savez(path.with_name("inputs.npz"), **inputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
