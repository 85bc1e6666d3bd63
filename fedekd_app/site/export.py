"""A site's final model as a self-contained folder, and reading one back."""

import copy
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedekd_app import __version__, tensorfile
from fedekd_app.config.loading import validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data.pool import READER_VERSION
from fedekd_app.data.ranges import Ranges
from fedekd_app.data.scaling import Scaling, target_scale
from fedekd_app.errors import ModelError
from fedekd_app.evaluation.operating import OperatingPoint
from fedekd_app.files import read_versioned, tensor_metadata, write_json
from fedekd_app.models.build import Architecture
from fedekd_app.models.encoders import Encoded
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.seeds import derive
from fedekd_app.site.encoding import LocalEncoder, load_encoder

FORMAT_VERSION = 3
CARD, WEIGHTS = "model.json", "weights.safetensors"
# These say how a site trains, or what to do with the one file that it trained on.
_NOT_READING = {"model", "share_class_counts", "sheet", "split_column", "skip_unlabelled", "skip_unreadable"}
_PROBE_TOLERANCE = 1e-3  # of the largest output, which leaves room for another CPU's rounding
_MOST_SCALES_IN_FLOAT32 = 1e4  # of a target's centre, beyond which float32 blurs its differences

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Origin:
    """How a model is built and its inputs are prepared. A plug-in site's own code knows that, so it records none."""

    #: Those of "private", "proxy" and "linear".
    architectures: Mapping[str, Architecture] = field(default_factory=dict)
    scaling: Scaling = field(default_factory=dict)
    reading: Site = field(default_factory=Site)
    reader_version: int = READER_VERSION
    encoder: LocalEncoder | None = None
    ranges: Ranges | None = None


def export(folder: Path, name: str, plan: Plan, predictor: Blend, origin: Origin) -> None:
    """The caller adds an encoder's weights, where the folder needs them."""
    architectures, encoder, members = origin.architectures, origin.encoder, []
    for role, member in predictor.members.items():
        architecture = architectures[_kind(role)] if architectures else None
        members.append({
            "role": role,
            "weight": member.weight,
            "offset": None if member.offset is None else member.offset.tolist(),
            "architecture": architecture and architecture.name,
            "seed": 0 if role in ("proxy", "linear") else derive(plan.seed, "private"),
            "found_in": str(architecture.folder) if architecture and architecture.own and architecture.folder else None,
        })  # fmt: skip
    weights: dict[str, Mapping[str, Tensor]] = {}
    for role, member in predictor.members.items():
        state = weights[role] = member.model.state_dict()
        # A state_dict leaves these out, and a new model may draw them afresh.
        buffers = member.model.named_buffers(remove_duplicate=False)
        weights[f"{role}-buffers"] = {name: buffer for name, buffer in buffers if name not in state}
    width = encoder.card.width if encoder else 0
    note = {"probe": _probe(predictor, plan.task, width).tolist()} if architectures else {}
    tensorfile.save(folder / WEIGHTS, tensorfile.nest(weights), note, durable=True)
    card = {
        "format_version": FORMAT_VERSION,
        "fedekd": __version__,
        "site": name,
        "method": plan.method,
        "task": plan.task.model_dump(mode="json"),
        "scaling": origin.scaling,
        "reading": _reading(origin.reading),
        "reader_version": origin.reader_version,
        "encoder": encoder and encoder.description,
        "members": members,
        "ranges": origin.ranges and origin.ranges.stored(),
        "scores": {},
    }
    write_json(folder / CARD, card)
    if any(architecture.own for architecture in architectures.values()):
        try:
            Exported.open(folder).heads()
        except ModelError as error:
            log.warning("%s", error)


def _reading(site: Site) -> dict[str, Any]:
    """The site's keys that new files are read by. One that holds a path belongs to this machine."""
    keys = site.model_dump(include=Site.model_fields.keys() - _NOT_READING, exclude_none=True)
    return site.model_dump(mode="json", include={key for key, value in keys.items() if not _has_path(value)})


def _has_path(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_has_path, value)) if isinstance(value, list | tuple) else isinstance(value, Path)


def checksum_of(folder: Path) -> str:
    return tensor_metadata(folder / WEIGHTS).get("checksum", "")


def _probe(model: nn.Module, task: Task, features: int) -> Tensor:
    """Outputs on fixed made-up inputs, by which a rebuilt model shows that it is the one that was scored."""
    shape = (features + math.prod(task.input_shape),) if features else task.input_shape
    inputs = torch.arange(2 * math.prod(shape), dtype=torch.float64).sin().float()
    device = next(model.parameters()).device
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = model if device.type == "cpu" else copy.deepcopy(model).cpu()
        outputs: Tensor = model.eval()(inputs.reshape(2, *shape))
    return outputs.float()


def _kind(role: str) -> str:
    return "private" if role == "twin" else role


class InUnits(nn.Module):
    def __init__(self, model: nn.Module, centre: float, scale: float) -> None:
        super().__init__()
        self.model, self.centre, self.scale = model, centre, scale

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        outputs: Tensor = self.model(*inputs, **named)
        precise = abs(self.centre) > _MOST_SCALES_IN_FLOAT32 * self.scale
        return (outputs.double() if precise else outputs) * self.scale + self.centre


@dataclass(frozen=True)
class Exported:
    folder: Path
    task: Task
    scaling: Scaling
    reading: Site
    members: list[dict[str, Any]]
    reader_version: int
    encoder: dict[str, Any] | None
    #: All of model.json.
    card: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Exported":
        if not (folder / CARD).exists():
            raise ModelError(f"{folder} is not a model folder: it has no {CARD}. A run's are in sites/NAME/model")
        card = read_versioned(folder / CARD, FORMAT_VERSION)
        task, reading = validate(Task, card["task"]), validate(Site, card["reading"])
        version, encoder = card.get("reader_version", 1), card.get("encoder")
        return cls(folder, task, card["scaling"], reading, card["members"], version, encoder, card)

    @property
    def point(self) -> OperatingPoint:
        return OperatingPoint.restore(self.card.get("operating_point"), self.task.classes)

    @property
    def ranges(self) -> Ranges:
        """Release 0.1 stored none, but its scaling says much the same of a table's numbers."""
        if stored := self.card.get("ranges"):
            return Ranges(**stored)
        fitted = [name for name in self.task.numeric if name not in self.task.scale]
        return Ranges.around({name: self.scaling[name] for name in fitted})

    @property
    def features(self) -> int:
        return int(self.encoder["features"]) if self.encoder else 0

    def model(self, given: Mapping[str, nn.Module | None] | None = None, code_dir: Path | None = None) -> nn.Module:
        blend = self.blend(given, code_dir)
        return InUnits(blend, *target_scale(self.task, self.scaling)).eval() if self.task.regression else blend

    def blend(self, given: Mapping[str, nn.Module | None] | None = None, code_dir: Path | None = None) -> nn.Module:
        """Logits, or a regression target as it was scaled for training."""
        blend = self.heads(given, code_dir)
        if not self.encoder:
            return blend
        found_in = self.encoder["found_in"] and Path(self.encoder["found_in"])
        return Encoded(load_encoder(self.folder, code_dir or found_in, self.encoder["fingerprint"]), blend).eval()

    def heads(self, given: Mapping[str, nn.Module | None] | None = None, code_dir: Path | None = None) -> Blend:
        """All but the encoder."""
        weights, note = tensorfile.load(self.folder / WEIGHTS)
        members = {}
        for entry in self.members:
            role, model = entry["role"], (given or {}).get(_kind(entry["role"]))
            model = self._build(entry, code_dir) if model is None else copy.deepcopy(model)
            try:
                model.load_state_dict(tensorfile.group(weights, role))
                for name, buffer in tensorfile.group(weights, f"{role}-buffers").items():
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, buffer)
            except (RuntimeError, AttributeError) as error:
                detail = " ".join(str(error).split())
                raise ModelError(f"the {role} model no longer fits the weights in {self.folder}: {detail}") from None
            members[role] = Member(model, entry["weight"], entry["offset"] and torch.tensor(entry["offset"]))
        blend = Blend(members).eval()
        if "probe" in note:
            scored = torch.tensor(note["probe"])
            tolerance = _PROBE_TOLERANCE * max(1.0, float(scored.nan_to_num(0, 0, 0).abs().max()))
            if not torch.allclose(_probe(blend, self.task, self.features), scored, atol=tolerance, equal_nan=True):
                raise ModelError(
                    f"rebuilt from {self.folder}, the model does not give the outputs of the one that was scored: its "
                    "code has changed, or it keeps random values outside its parameters and buffers"
                )
        return blend

    def _build(self, entry: Mapping[str, Any], code_dir: Path | None) -> nn.Module:
        if entry["architecture"] is None:
            raise ModelError(
                f"{self.folder} comes from your own Flower app: pass load_model its {_kind(entry['role'])}= module"
            )
        folder = code_dir or (entry["found_in"] and Path(entry["found_in"]))
        architecture = Architecture(entry["architecture"], folder, self.features, entry["role"] == "proxy")
        try:
            return architecture.build(self.task, entry.get("seed", 0))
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
