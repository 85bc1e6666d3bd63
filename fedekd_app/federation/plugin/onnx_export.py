"""A plug-in site's final model as ONNX."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from fedekd_app.errors import DataError
from fedekd_app.inference.export import Exported
from fedekd_app.inference.onnx import save_onnx
from fedekd_app.invocation import Inputs, Several, parts_of
from fedekd_app.reporting.model_card import model_card
from fedekd_app.training.batches import as_inputs


class _Positional(nn.Module):
    """A model that takes in order what it would take by name."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(dict(zip(self.names, inputs, strict=True)) if self.names else _one_or_all(inputs))
        return outputs


def _one_or_all(inputs: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    return inputs[0] if len(inputs) == 1 else inputs


def _names(inputs: Inputs) -> list[str]:
    if not isinstance(inputs, Several):
        return ["inputs"]
    return list(inputs.named) or [f"inputs_{place}" for place in range(len(inputs.positional))]


def export_onnx(
    folder: str | Path,
    path: str | Path,
    example: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    *,
    private: nn.Module,
    proxy: nn.Module | None = None,
) -> None:
    """Write a final model from `respond` as one ONNX file, if onnxruntime gives the same outputs.

    Parameters
    ----------
    folder, private, proxy
        As for `load_model`.
    path : str or Path
        The file to write.
    example : Tensor, or a tuple or dict of them
        The inputs of two samples or more. The file takes batches of any size, and of these shapes otherwise.
    """
    inputs, exported = as_inputs(example), Exported.open(Path(folder))
    if len(inputs) < 2:
        raise DataError("example needs at least two samples, or the file would take only one at a time")
    model = exported.model({"private": private, "proxy": proxy}).cpu()
    positional = _Positional(model, list(inputs.named) if isinstance(inputs, Several) else []).eval()
    trial = {name: part.cpu() for name, part in zip(_names(inputs), parts_of(inputs), strict=True)}
    save_onnx(exported, positional, trial, Path(path), model_card(exported.card))
