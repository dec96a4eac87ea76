"""ONNX Runtime and OpenVINO as functions of torch tensors, in float32 and with as many threads as torch has."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Session = Callable[[list[np.ndarray]], np.ndarray]


def onnx_runtime(path: Path) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def onnx_runtime_in_int8(path: Path) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    quantize_dynamic(model, quantised := path.with_name("int8.onnx"), op_types_to_quantize=["MatMul"])
    return onnx_runtime(quantised)


def openvino(path: Path) -> Session:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then uses a stub that sends nothing.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True)[0]


def through_onnx(open_session: Callable[[Path], Session], model: nn.Module) -> Callable[..., Any]:
    """The first call exports the model."""
    sessions: list[Session] = []

    def run(*inputs: Tensor) -> Tensor:
        if not sessions:
            path = Path(tempfile.mkdtemp(), "model.onnx")
            original = model.build_unquantised() if hasattr(model, "build_unquantised") else model
            torch.onnx.export(original, inputs, path, dynamo=True, verbose=False)
            sessions.append(open_session(path))
        return torch.from_numpy(sessions[0]([each.numpy() for each in inputs]))

    return run
