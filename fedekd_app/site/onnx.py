"""An exported model as one ONNX file, written only if onnxruntime gives the same outputs."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fedekd_app.errors import ModelError
from fedekd_app.files import replacing
from fedekd_app.site.export import Exported

_TOLERANCE = 1e-4  # of the largest output


def write_onnx(folder: Path, path: Path, code_dir: Path | None = None) -> float:
    """Returns the largest difference between the two runtimes' outputs."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ModelError("ONNX export needs the onnx extra: install fedekd[onnx]")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    exported = Exported.open(folder)
    model = exported.model(code_dir=code_dir)
    trial = torch.randn(5, *exported.task.input_shape, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with replacing(path) as scratch, warnings.catch_warnings(action="ignore"):
        try:
            names = {"input_names": ["inputs"], "output_names": ["outputs"]}
            program = torch.onnx.export(model, (trial[:2],), dynamic_shapes=({0: "batch"},), verbose=False, **names)  # type: ignore[arg-type]
        except torch.onnx.OnnxExporterError as error:
            raise ModelError(f"PyTorch cannot export this model to ONNX: {error.__cause__ or error}") from None
        assert program
        scratch.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        expected = model(trial).detach().numpy()
        difference = float(np.abs(session.run(None, {"inputs": trial.numpy()})[0] - expected).max())
        if not difference <= _TOLERANCE * max(1.0, float(np.abs(expected).max())):
            raise ModelError(f"onnxruntime's outputs differ from PyTorch's by {difference:.3g}, so nothing was written")
    return difference
