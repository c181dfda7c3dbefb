"""ONNX Runtime, on any execution provider."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from functools import partial
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
import ort_coverage
import ort_cuda
import ort_libraries
import ort_optimizers
import ort_options
import ort_placement
import ort_providers
import ort_refusals
from model_backend import (
    ModelBackend,
    OptionError,
    get_required_inputs,
    make_probe_model,
    map_inputs_by_name,
)
from native_code import LIBRARY_OPTIONS
from onnx.backend.base import BackendRep
from ort_providers import CPU, CUDA, is_cpu_provider, resolve_provider
from ort_values import SMALL_TYPE, convert_from_ort, convert_to_ort, has_small_type


class OrtRep(BackendRep):
    """An inference session for `source`, the path or the serialized bytes of `model`."""

    def __init__(
        self,
        model: onnx.ModelProto,
        source: Any,
        device: str,
        options: Any,
        backend: type[OrtBackend],
    ) -> None:
        self.model, self.provider = model, resolve_provider(device, options).name
        create_session = partial(backend.create_session, source, device, options)
        self._create_unoptimized_session = partial(
            backend.create_session, source, device, {**options, "optimization": "none"}
        )
        with ort_refusals.detect_optimizer_error(model, self._create_unoptimized_session):
            self.session = create_session()
        self._placement = (
            ort_placement.find_placement(self.session, self.provider, model, create_session)
            if self.provider != CPU and ort_placement.HAS_ASSIGNMENT_API
            else None
        )
        self._input_names = [value.name for value in get_required_inputs(model.graph)]
        arguments = (*self.session.get_inputs(), *self.session.get_outputs())
        self._has_only_numpy_types = not any(
            SMALL_TYPE.search(argument.type) for argument in arguments
        )

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`. Raise OptimiserError if a rewrite causes a refusal."""
        is_array_list = isinstance(inputs, list) and all(
            type(value) is np.ndarray for value in inputs
        )
        feeds = (
            dict(zip(self._input_names, inputs))
            if is_array_list
            else map_inputs_by_name(self.model, inputs)
        )
        try:
            return self._run_session(feeds)
        except Exception:
            with ort_refusals.detect_optimizer_error(
                self.model, lambda: self._create_unoptimized_session().run(None, feeds)
            ):
                raise

    def _run_session(self, feeds: dict[str, Any]) -> tuple[Any, ...]:
        """Run the session on `feeds`, using OrtValues for the types that numpy lacks."""
        if self._has_only_numpy_types:
            return tuple(self.session.run(None, feeds))
        if any(SMALL_TYPE.search(output.type) for output in self.session.get_outputs()):
            values = {name: convert_to_ort(value) for name, value in feeds.items()}
            return tuple(map(convert_from_ort, self.session.run_with_ort_values(None, values)))
        feeds = {
            name: convert_to_ort(item) if has_small_type(item) else item
            for name, item in feeds.items()
        }
        return tuple(self.session.run(None, feeds))

    def placement(self) -> list[tuple[str, str, bool]] | None:
        """Return (name, operator, is on the provider) for each node.

        Return None for the CPU provider, and if this release cannot report it.
        """
        return self._placement


class OrtBackend(ModelBackend):
    """ONNX Runtime, with the options that `option_types` lists."""

    option_types = {
        "provider": str,
        "provider_library": str,
        "provider_options": dict,
        "custom_op_library": object,  # One library or a list, which `find_libraries` checks.
        "optimization": str,
        "session_config": dict,
        "disabled_optimizers": list,
    }
    overrides_initializers = True
    optimizers = ort_optimizers.NAMES
    threads = int(os.environ.get("OMP_NUM_THREADS", "0").split(",")[0])
    # The options of the last successful `describe`, since `supports_device` is passed none.
    _options_by_device: dict[str, dict[str, Any]] = {}

    @classmethod
    def is_fork_safe(cls, device: str, **options: Any) -> bool:
        """Return whether the provider is the CPU's, which has no state before its first session."""
        return is_cpu_provider(device, options) and not options.get("custom_op_library")

    @classmethod
    def set_threads(cls, count: int) -> None:
        OrtBackend.threads = count

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> OrtRep:
        if not is_cpu_provider(device, options):
            model = copy.deepcopy(model)
            used_names = {node.name for node in model.graph.node}
            for node in model.graph.node:  # placement() identifies nodes by name.
                if not node.name and (name := "".join(node.output[:1])) not in used_names:
                    node.name = name
        return OrtRep(model, model.SerializeToString(), device, options, cls)

    @classmethod
    def prepare_file(cls, path: str, device: str = "CPU", **options: Any) -> OrtRep:
        return OrtRep(onnx.load(path, "protobuf", False), path, device, options, cls)

    @classmethod
    def make_session_options(cls, device: str, **options: Any) -> Any:
        """Return the SessionOptions for `options`, without a provider. A subclass may extend it."""
        session_options = ort.SessionOptions()
        session_options.log_severity_level = 3
        session_options.intra_op_num_threads = OrtBackend.threads
        level = options.get("optimization", "all")
        session_options.graph_optimization_level = ort_options.get_optimization_level(level)
        for key, value in ort_options.format_values(options.get("session_config", {})).items():
            session_options.add_session_config_entry(key, value)
        for path in ort_libraries.find_libraries(options, "custom_op_library"):
            session_options.register_custom_ops_library(path)
        return session_options

    @classmethod
    def create_session(cls, source: Any, device: str, options: Any, **settings: Any) -> Any:
        """Create an InferenceSession for `source`. Raise RuntimeError if its provider is missing.

        `settings` are attributes of its SessionOptions.
        """
        provider, provider_options, ep_device = resolve_provider(device, options)
        if provider == CUDA:
            provider_options = ort_cuda.make_poisoning_allocator()[0] | provider_options
        session_options = cls.make_session_options(device, **options)
        for name, setting in settings.items():
            setattr(session_options, name, setting)
        if provider != CPU:
            key = (
                "record_ep_graph_assignment_info"
                if ort_placement.HAS_ASSIGNMENT_API
                else "disable_cpu_ep_fallback"
            )
            session_options.add_session_config_entry(f"session.{key}", "1")
        if ep_device:
            values = ort_options.format_values(provider_options)
            session_options.add_provider_for_devices([ep_device], values)
        session = ort.InferenceSession(
            source,
            session_options,
            None if ep_device else [(provider, provider_options)],
            enable_fallback=0,
            disabled_optimizers=set(options.get("disabled_optimizers", ())),
        )
        # If a provider fails to load, ONNX Runtime only logs that and continues without it.
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} did not load, so the model would run on the CPU")
        session.disable_fallback()
        return session

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether the provider last described for `device`, or else its default, works."""
        try:
            cls._run_probe_model(device, cls._options_by_device.get(device, {}))
        except Exception:
            return False
        return True

    @classmethod
    def list_libraries(cls, device: str, **options: Any) -> list[str]:
        """Return the paths of the plugin provider's library and the custom operators' libraries."""
        return [
            path for key in LIBRARY_OPTIONS for path in ort_libraries.find_libraries(options, key)
        ]

    @classmethod
    def check_options(cls, device: str, **options: Any) -> None:
        """Raise OptionError if ONNX Runtime would reject or ignore one of `options`."""
        ort_options.get_optimization_level(options.get("optimization", "all"))
        provider = resolve_provider(device, options).name
        ort_options.check_provider_options(provider, options.get("provider_options", {}))
        ort_options.check_session_config(options.get("session_config", {}))
        ort_options.check_optimizer_names(options.get("disabled_optimizers", []), cls.optimizers)
        for path in ort_libraries.find_libraries(options, "custom_op_library"):
            try:
                ort.SessionOptions().register_custom_ops_library(path)
            except Exception as error:
                raise OptionError(f"custom_op_library {path} does not load: {error}") from error
        if options.get("provider_options") or options.get("session_config"):
            defaults = {"provider": provider, "provider_library": options.get("provider_library")}
            try:
                OrtBackend._run_probe_model(device, options)
                if not _assigns_probe_to_provider(device, options) and _assigns_probe_to_provider(
                    device, defaults
                ):
                    raise RuntimeError(f"{provider} then takes no node, not even a Relu")
            except Exception as error:
                # If this fails too, the cause is the machine and not the options.
                OrtBackend._run_probe_model(device, defaults)
                raise OptionError(f"ONNX Runtime rejects these options: {error}") from error

    @classmethod
    def describe(cls, device: str, **options: Any) -> dict[str, Any]:
        """Return the provider's name, options and device, or raise if it does not work."""
        cls._run_probe_model(device, options)
        cls._options_by_device[device] = options
        return ort_providers.describe_provider(resolve_provider(device, options))

    @classmethod
    def _run_probe_model(cls, device: str, options: dict[str, Any]) -> None:
        """Raise if the provider does not work. One that is listed may still fail to load."""
        provider = resolve_provider(device, options).name
        if provider == CUDA:
            ort_cuda.check_cudnn()
        if provider != CPU:
            cls.run_model(make_probe_model(), [np.ones(2, np.float32)], device, **options)

    @classmethod
    def list_coverage(cls, device: str, **options: Any) -> dict[str, list[str]] | None:
        """Return the optimizers and kernels by kind, or None for another provider than the CPU."""
        if not is_cpu_provider(device, options):
            return None
        create_session = partial(cls._create_traced_session, device, options)
        return ort_coverage.list_coverage(create_session, options.get("disabled_optimizers", ()))

    @classmethod
    def trace_coverage(
        cls, model: onnx.ModelProto, reached: Collection[str], device: str, **options: Any
    ) -> dict[str, list[str]]:
        """Return the optimizers that change `model` and the kernels that it uses, by kind."""
        create_session = partial(cls._create_traced_session, device, options)
        return ort_coverage.trace_coverage(create_session, model, reached)

    @classmethod
    def _create_traced_session(
        cls,
        device: str,
        options: Any,
        source: bytes,
        disabled: Collection[str],
        settings: dict[str, Any],
    ) -> Any:
        """Create a session on one thread with `settings`, without the optimizers in `disabled`."""
        disabled = [*options.get("disabled_optimizers", ()), *disabled]
        options = {**options, "disabled_optimizers": disabled}
        return cls.create_session(source, device, options, intra_op_num_threads=1, **settings)

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        """Return whether `error` says that ONNX Runtime does not support the model."""
        return ort_refusals.is_refusal(error)


def _assigns_probe_to_provider(device: str, options: dict[str, Any]) -> bool:
    """Return whether the provider takes the probe model's node, or placement is unknown.

    Given a misspelt option value, a provider may leave every node to the CPU.
    """
    placement = OrtBackend.prepare(make_probe_model(), device, **options).placement()
    return placement is None or any(is_on_device for _, _, is_on_device in placement)
