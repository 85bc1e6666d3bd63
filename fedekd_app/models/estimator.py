"""A fitted scikit-learn estimator as an ONNX graph, which holds no code and outlives scikit-learn's releases."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedekd_app.errors import ModelError
from fedekd_app.models.predictor import OPSET, Description, Loading, Predictor
from fedekd_app.storage.tensorfile import Tensors

_LEAST_CHANCE = 1e-4


class Estimator(Predictor):
    """The graph takes the first `width` inputs to a prediction, or to the chances of the classes that it saw."""

    kind = "estimator"

    def __init__(self, name: str, graph: bytes, width: int, spread: Tensor | None, temperature: float = 1.0) -> None:
        """`spread` is a classifier's: classes that it saw × all classes, one-hot."""
        super().__init__()
        self.name, self._graph, self.width, self.spread, self.temperature = name, graph, width, spread, temperature

    @classmethod
    def of(cls, fitted: Any, width: int, outputs: int, temperature: float = 1.0) -> Self:
        return cls(type(fitted).__name__, graph_of(fitted, width), width, spread_of(fitted, outputs), temperature)

    @property
    def graph(self) -> bytes:
        return self._graph

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs[:, : self.width].float().cpu()
        if torch.compiler.is_compiling():
            name, shape = f"fedekd::{self._operator}", (rows.shape[0], 1 if self.spread is None else len(self.spread))
            found = torch.onnx.ops.symbolic(name, [rows], dtype=rows.dtype, shape=shape, version=1)
        else:
            found = torch.from_numpy(self.run(rows.detach().numpy()))
        return outputs_from(found, self.spread).to(inputs.device) / self.temperature

    def run(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._session.run(None, {self._session.get_inputs()[0].name: rows})[-1])

    def summary(self) -> str:
        return f"scikit-learn's {self.name}"

    def description(self) -> Description:
        return {"estimator": self.name, "width": self.width, "temperature": self.temperature}

    def tensors(self) -> Tensors:
        graph = torch.frombuffer(bytearray(self.graph), dtype=torch.uint8)
        return {"graph": graph} | ({} if self.spread is None else {"spread": self.spread})

    @classmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        _require("onnx", "onnxruntime")
        import onnx

        graph = tensors["graph"].numpy().tobytes()
        if _reads_files(onnx.load_from_string(graph)):
            raise ModelError("its estimator's graph names a file to read, which no graph of FedeKD's does")
        return cls(
            description["estimator"], graph, description["width"], tensors.get("spread"), description["temperature"]
        )

    def onnx_functions(self) -> list[Any]:
        import onnx

        model = onnx.load_from_string(self.graph)
        graph, node = model.graph, onnx.helper.make_node
        constants = [node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        last = node("Cast", [graph.output[-1].name], ["fedekd_outputs"], to=onnx.TensorProto.FLOAT)
        opsets = [onnx.helper.make_opsetid(*one) for one in OPSET.items()]
        nodes = [*constants, *graph.node, last]
        return [onnx.helper.make_function("fedekd", self._operator, [graph.input[0].name], last.output, nodes, opsets)]

    @property
    def _operator(self) -> str:
        return f"Estimator{zlib.crc32(self.graph)}"

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be copied, so a copy opens its own."""
        return {key: value for key, value in self.__dict__.items() if key != "_session"}


def predicted(fitted: Any, rows: np.ndarray) -> np.ndarray:
    """What its graph gives."""
    return np.asarray(fitted.predict_proba(rows) if hasattr(fitted, "classes_") else fitted.predict(rows))


def outputs_from(found: Tensor, spread: Tensor | None) -> Tensor:
    return found.float().reshape(-1, 1) if spread is None else (found.float() @ spread).clamp(min=_LEAST_CHANCE).log()


def graph_of(fitted: Any, width: int) -> bytes:
    _require("skl2onnx", "onnxruntime")
    from skl2onnx import to_onnx

    options = {"zipmap": False} if hasattr(fitted, "classes_") else None
    try:
        model = to_onnx(fitted, np.zeros((1, width), np.float32), "estimator", options=options, target_opset=OPSET)
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise ModelError(
            f"skl2onnx cannot convert {type(fitted).__name__}, so it cannot be stored: {reason}"
        ) from error
    return bytes(model.SerializeToString())


def spread_of(fitted: Any, outputs: int) -> Tensor | None:
    return torch.eye(outputs)[fitted.classes_.tolist()] if hasattr(fitted, "classes_") else None


def _require(*packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise ModelError("a scikit-learn estimator is stored as ONNX, which needs the onnx extra: install fedekd[onnx]")


def _reads_files(message: Any) -> bool:
    return any(
        field.name == "external_data" or any(map(_reads_files, value if isinstance(value, Sequence) else [value]))
        for field, value in message.ListFields()
        if field.message_type
    )
