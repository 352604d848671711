"""Sets each peer's runtime up at its best. Each is imported only in the process that times it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops._suites._suite import Contender, Run
from tvmops._threads import thread_count
from tvmops._workload import Workload
from tvmops.testing._arrays import Array

# From a workload and its inputs: a model of one node, and the inputs that are not constants.
MakeModel = Callable[[Workload, list[Array]], tuple[bytes, dict[str, Array]]]


def onnx_model(
    op_type: str, inputs: Mapping[str, Array | None], constants: Sequence[str], **attributes: Any
) -> tuple[bytes, dict[str, Array]]:
    from onnx import TensorProto, helper, numpy_helper

    present = {name: array for name, array in inputs.items() if array is not None}
    fed = {name: array for name, array in present.items() if name not in constants}
    names = [name if name in present else "" for name in inputs]
    while not names[-1]:
        names.pop()
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["out"], **attributes)],
        op_type,
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in fed.items()],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(v, k) for k, v in present.items() if k in constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return model.SerializeToString(), fed


def onnx_peers(make: MakeModel) -> tuple[Contender, ...]:
    return (
        Contender(
            "ONNX Runtime", functools.partial(_onnxruntime, make), packages=("onnxruntime", "onnx")
        ),
        Contender("OpenVINO", functools.partial(_openvino, make), packages=("openvino", "onnx")),
    )


def _onnxruntime(make: MakeModel, workload: Workload, arrays: list[Array], _: str) -> list[Run]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model, fed = make(workload, arrays)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return [Run(lambda: session.run(None, fed)[0])]


def _openvino(make: MakeModel, workload: Workload, arrays: list[Array], _: str) -> list[Run]:
    # Without this module OpenVINO falls back on a stub, and reports nothing over the network.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino.preprocess import PrePostProcessor

    model, fed = make(workload, arrays)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": thread_count(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
    }
    core = openvino.Core()

    def run(channels_last: bool) -> Run:
        graph, inputs = core.read_model(model), list(fed.values())
        if channels_last:
            spatial = "DHW"[5 - inputs[0].ndim :]
            steps = PrePostProcessor(graph)
            for port in (steps.input(0), steps.output(0)):
                port.tensor().set_layout(openvino.Layout(f"N{spatial}C"))
                port.model().set_layout(openvino.Layout(f"NC{spatial}"))
            graph, inputs[0] = steps.build(), np.ascontiguousarray(np.moveaxis(inputs[0], 1, -1))
        request = core.compile_model(graph, "CPU", settings).create_infer_request()
        return Run(
            lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0],
            lambda out: np.moveaxis(out, -1, 1) if channels_last else out,
        )

    return [run(False), run(True)]


def torch_runs(function: Callable[..., Any], arrays: Sequence[Array], device: str) -> list[Run]:
    """`function` on the arrays as they are, and in channels-last memory."""
    import torch

    torch.set_num_threads(thread_count())
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    plain = [torch.from_numpy(array).to(device, copy=True) for array in arrays]
    last = [t.contiguous(memory_format=formats.get(t.ndim, torch.contiguous_format)) for t in plain]
    settings = [plain, last] if plain[0].ndim in formats else [plain]
    return [Run(functools.partial(function, *tensors), to_numpy) for tensors in settings]


def on_device(arrays: Sequence[Array], device: str) -> list[Any]:
    """NumPy arrays for the CPU, torch tensors for a GPU."""
    if device == "cpu":
        return list(arrays)
    import torch

    return [torch.from_numpy(array).to(device) for array in arrays]


def to_numpy(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else value.cpu().numpy()
