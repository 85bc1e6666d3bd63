"""A site's final model as a self-contained folder, and reading one back."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedekd_app import __version__, tensorfile
from fedekd_app.config.loading import validate
from fedekd_app.config.sections import Task
from fedekd_app.config.settings import Plan
from fedekd_app.config.site import Site
from fedekd_app.data.scaling import Scaling, target_scale
from fedekd_app.errors import ModelError
from fedekd_app.files import read_versioned, write_json
from fedekd_app.models.build import Architecture
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.site.setup import Outcome

FORMAT_VERSION = 1
CARD, WEIGHTS = "model.json", "weights.safetensors"
_READING = {"window", "decimal", "encoding"}


def export(
    folder: Path,
    name: str,
    plan: Plan,
    outcome: Outcome,
    architectures: Mapping[str, Architecture] | None = None,
    scaling: Scaling | None = None,
    site: Site | None = None,
) -> None:
    """`architectures` are those of "private" and "proxy". A plug-in site has none to record."""
    members = []
    for role, member in outcome.predictor.members.items():
        architecture = architectures[_kind(role)] if architectures else None
        members.append({
            "role": role,
            "weight": member.weight,
            "offset": None if member.offset is None else member.offset.tolist(),
            "architecture": architecture and architecture.name,
            "found_in": str(architecture.folder) if architecture and architecture.own and architecture.folder else None,
        })  # fmt: skip
    weights = {role: member.model.state_dict() for role, member in outcome.predictor.members.items()}
    tensorfile.save(folder / WEIGHTS, tensorfile.nest(weights), {}, durable=True)
    card = {
        "format_version": FORMAT_VERSION,
        "fedekd": __version__,
        "site": name,
        "method": plan.method,
        "task": plan.task.model_dump(mode="json"),
        "scaling": scaling or {},
        "reading": (site or Site()).model_dump(mode="json", include=_READING),
        "members": members,
        "scores": outcome.scores,
    }
    write_json(folder / CARD, card)


def _kind(role: str) -> str:
    return "proxy" if role == "proxy" else "private"


class InUnits(nn.Module):
    def __init__(self, model: nn.Module, centre: float, scale: float) -> None:
        super().__init__()
        self.model, self.centre, self.scale = model, centre, scale

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs) * self.scale + self.centre
        return outputs


@dataclass(frozen=True)
class Exported:
    folder: Path
    task: Task
    scaling: Scaling
    reading: Site
    members: list[dict[str, Any]]

    @classmethod
    def open(cls, folder: Path) -> "Exported":
        if not (folder / CARD).exists():
            raise ModelError(f"{folder} is not a model folder: it has no {CARD}. A run's are in sites/NAME/model")
        card = read_versioned(folder / CARD, FORMAT_VERSION)
        return cls(
            folder, validate(Task, card["task"]), card["scaling"], validate(Site, card["reading"]), card["members"]
        )

    def model(self, given: Mapping[str, nn.Module | None] | None = None, code_dir: Path | None = None) -> nn.Module:
        weights, _ = tensorfile.load(self.folder / WEIGHTS)
        members = {}
        for entry in self.members:
            role, model = entry["role"], (given or {}).get(_kind(entry["role"]))
            model = self._build(entry, code_dir) if model is None else copy.deepcopy(model)
            try:
                model.load_state_dict(tensorfile.group(weights, role))
            except RuntimeError as error:
                detail = " ".join(str(error).split())
                raise ModelError(f"the {role} model no longer fits the weights in {self.folder}: {detail}") from None
            members[role] = Member(model, entry["weight"], entry["offset"] and torch.tensor(entry["offset"]))
        blend = Blend(members)
        return (InUnits(blend, *target_scale(self.task, self.scaling)) if self.task.regression else blend).eval()

    def _build(self, entry: Mapping[str, Any], code_dir: Path | None) -> nn.Module:
        if entry["architecture"] is None:
            raise ModelError(
                f"{self.folder} comes from your own Flower app: pass load_model its {_kind(entry['role'])}= module"
            )
        architecture = Architecture(entry["architecture"], code_dir or (entry["found_in"] and Path(entry["found_in"])))
        try:
            return architecture.build(self.task)
        except ModelError as error:
            if not architecture.own:
                raise
            raise ModelError(
                f"this model needs the code that built it; if that has moved, give its folder as --code-dir. {error}"
            ) from None


def load_model(
    folder: str | Path,
    *,
    private: nn.Module | None = None,
    proxy: nn.Module | None = None,
    code_dir: str | Path | None = None,
) -> nn.Module:
    """A site's final predictor: preprocessed inputs to logits, or to predictions in the target's units.

    Parameters
    ----------
    folder : str or Path
        The site's `model` folder.
    private, proxy : torch.nn.Module, optional
        The architectures, for a model trained through `respond`. They are copied, not changed.
        `proxy` is needed only where the predictor is a blend.
    code_dir : str or Path, optional
        Where a `module:factory` model's code is, if it has moved.
    """
    code = Path(code_dir).absolute() if code_dir else None
    return Exported.open(Path(folder)).model({"private": private, "proxy": proxy}, code)
