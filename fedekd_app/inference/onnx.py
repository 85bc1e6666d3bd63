"""An exported model as one ONNX file, written only if onnxruntime gives the same outputs."""

import json
import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedekd_app.errors import ModelError
from fedekd_app.inference.export import Exported
from fedekd_app.models.predictor import OPSET, Predictor
from fedekd_app.storage.files import replacing

_TOLERANCE = 1e-4  # of the largest output


class _Calling(nn.Module):
    """A model with its thresholds, as `OperatingPoint.calls` applies them."""

    def __init__(self, model: nn.Module, exported: Exported) -> None:
        super().__init__()
        self.model, self.task, self.thresholds = model, exported.task, exported.point.thresholds
        self.adjustment = exported.point.adjustment

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs, indices = self.model(*inputs), range(self.task.outputs)
        if not self.thresholds:
            adjusted = outputs + torch.tensor(self.adjustment)
            if not self.task.exclusive:
                return outputs, outputs.sigmoid(), (adjusted > 0).long()
            return outputs, outputs.softmax(1), adjusted.argmax(1)
        if not self.task.exclusive:
            thresholds = torch.tensor([self.thresholds.get(index, 0.0) for index in indices])
            return outputs, outputs.sigmoid(), (outputs > thresholds).long()
        ((sought, threshold),) = self.thresholds.items()
        others = torch.tensor([index for index in indices if index != sought])
        found = outputs[:, sought] - outputs[:, others].logsumexp(1) > threshold
        return outputs, outputs.softmax(1), torch.where(found, sought, others[outputs[:, others].argmax(1)])


class _Beside(nn.Module):
    def __init__(self, model: nn.Module, exported: Exported) -> None:
        super().__init__()
        self.model, self.task, self.point = model, exported.task, exported.point

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(*inputs)
        return outputs, *self.task.beside_outputs(outputs, self.point).values()


def write_onnx(
    folder: Path, path: Path, code_dir: Path | None = None, card: str = "", trust_code: bool = False
) -> float:
    """Returns the largest difference between the two runtimes' outputs."""
    exported = Exported.open(folder)
    model = exported.model(None, code_dir, trust_code)
    trial = torch.randn(5, *exported.task.input_shape, generator=torch.Generator().manual_seed(0))
    return save_onnx(exported, model, {"inputs": trial}, path, card)


def save_onnx(exported: Exported, model: nn.Module, trial: Mapping[str, Tensor], path: Path, card: str = "") -> float:
    """`model` takes the values of `trial`, a batch of two samples or more, in their order."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ModelError("ONNX export needs the onnx extra: install fedekd[onnx]")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it starts, before it can be told anything
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with replacing(path) as scratch, warnings.catch_warnings(action="ignore"):
        proto = _traced(exported, model, trial)
        _forget_sources(proto)
        proto.doc_string = card
        for key in ("task", "scaling", "unused", "operating_point"):
            proto.metadata_props.add(key=key, value=json.dumps(exported.card.get(key)))
        scratch.write_bytes(proto.SerializeToString())
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        expected = model(*trial.values()).detach().numpy()
        outputs, *decided = session.run(None, {name: inputs.numpy() for name, inputs in trial.items()})
        difference = float(np.abs(outputs - expected).max())
        if not difference <= _TOLERANCE * max(1.0, float(np.abs(expected).max())):
            raise ModelError(f"onnxruntime's outputs differ from PyTorch's by {difference:.3g}, so nothing was written")
        if decided[1:] and not np.array_equal(decided[1], exported.task.calls(outputs, exported.point)):
            raise ModelError("onnxruntime's calls differ from those of `predict`, so nothing was written")
    return difference


def _forget_sources(message: Any) -> None:
    """PyTorch notes on each node the files, with their paths, and the lines of code that it was traced from."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in value if isinstance(value, Sequence) else [value]:
                _forget_sources(part)


def _traced(exported: Exported, model: nn.Module, trial: Mapping[str, Tensor]) -> Any:
    names: Sequence[str] = ["outputs"]
    if beside := exported.task.beside_outputs(model(*trial.values()), exported.point):
        model, names = _Beside(model, exported).eval(), ["outputs", *beside]
    elif exported.point.thresholds or any(exported.point.adjustment):
        model, names = _Calling(model, exported).eval(), ["outputs", "probabilities", "prediction"]
    inputs, shapes = tuple(batch[:2].clone() for batch in trial.values()), torch.export.ShapesCollection()
    for batch in inputs:
        shapes[batch] = {0: "batch"}
    predictors = (module for module in model.modules() if isinstance(module, Predictor))
    functions = {function.name: function for one in predictors for function in one.onnx_functions()}
    try:
        program = torch.onnx.export(
            model,
            inputs,
            input_names=list(trial),
            output_names=names,
            dynamic_shapes=shapes.dynamic_shapes(model, inputs),
            opset_version=OPSET[""] if functions else None,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot export this model to ONNX: {error.__cause__ or error}") from None
    assert program
    return _inlined(program.model_proto, functions.values()) if functions else program.model_proto


def _inlined(proto: Any, functions: Iterable[Any]) -> Any:
    """So that the file has only ONNX's own operators."""
    from onnx import helper, inliner

    proto.functions.extend(functions)
    proto = inliner.inline_local_functions(proto)
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*one) for one in OPSET.items())
    return proto
