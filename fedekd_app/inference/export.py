"""A site's final model as a self-contained folder, and reading one back."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedekd_app import __version__
from fedekd_app.config.loading import read_task, validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.site import Site
from fedekd_app.data.pool import READER_VERSION
from fedekd_app.data.ranges import Ranges
from fedekd_app.data.scaling import Scaling, target_scale
from fedekd_app.data.unused import Ignoring
from fedekd_app.errors import ModelError
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.evaluation.results import SUSPECT_MODEL
from fedekd_app.inference import local_encoder
from fedekd_app.inference.local_encoder import LocalEncoder, read_encoder
from fedekd_app.inference.trust import admit, outside_code, untrusted
from fedekd_app.models import encoders
from fedekd_app.models.build import Architecture, view_of
from fedekd_app.models.encoders import Encoded
from fedekd_app.models.network import Network
from fedekd_app.models.predictor import Loading, Predictor, predictor_class
from fedekd_app.models.wrappers import Blend, Member, adjustment_of
from fedekd_app.seeds import derive
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import read_versioned, tensor_metadata, write_json
from fedekd_app.storage.records import CodeEntry, EncoderEntry, MemberEntry, ModelRecord, Tree
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task

FORMAT_VERSION = 3
CARD, WEIGHTS = "model.json", "weights.safetensors"
# These say how a site trains, or what to do with the one file that it trained on.
_NOT_READING = {
    "model", "share_class_counts", "sheet", "join_on", "join_sheet", "split_column", "skip_unlabelled",
    "skip_unreadable", "lacks", "own_columns",
}  # fmt: skip
_PROBE_TOLERANCE = 1e-3  # of the largest output, which leaves room for another CPU's rounding
_MOST_SCALES_IN_FLOAT32 = 1e4  # of a target's centre, beyond which float32 blurs its differences

#: A user's own modules, as "private" and "proxy", in place of those that the folder names.
Given = Mapping[str, nn.Module | None] | None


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
    #: The columns that the site lacks, or that were blank in all its training rows.
    unused: tuple[str, ...] = ()


def export(folder: Path, name: str, plan: Plan, predictor: Blend, origin: Origin) -> None:
    """Write the folder, and check that it gives this predictor back. The caller first adds any encoder's weights."""
    architectures, encoder, unused = origin.architectures, origin.encoder, set(origin.unused)
    members, weights = [], dict[str, Mapping[str, Tensor]]()
    for role, member in predictor.members.items():
        model = member.model
        if isinstance(model, Ignoring):  # an earlier run's, which was kept
            unused, model = unused.union(model.unused), model.model
        own = model if isinstance(model, Predictor) else _network(role, model, plan, architectures)
        predictor_class(own.kind)  # which must be installed, or nobody could open the folder
        about = {"role": role, "weight": member.weight, "kind": own.kind, "summary": own.summary()}
        members.append(cast(MemberEntry, {**own.description(), **about}))
        weights[role] = own.tensors()
        # Its digits tell the classes' sizes, so it goes with the weights and not on the card.
        weights[f"{role}-prior"] = {} if member.offset is None else {"offset": member.offset}
    if all(views := [view_of(member.model) for member in predictor.members.values()]) and views[0]:
        unused.update(*views[0])  # it is the averaged model alone, as under FedAvg
    scored = Ignoring(predictor, plan.task, unused) if unused else predictor
    note = {"probe": _probe(scored, plan.task, encoder.card.width if encoder else 0).tolist()} if architectures else {}
    tensorfile.save(folder / WEIGHTS, tensorfile.nest(weights), note, durable=True)
    card: ModelRecord = {
        "format_version": FORMAT_VERSION,
        "fedekd": __version__,
        "site": name,
        "method": plan.method,
        "task": plan.task.model_dump(mode="json"),
        "scaling": origin.scaling,
        "unused": [column for column in plan.task.columns if column in unused],
        "reading": _reading(origin.reading),
        "reader_version": origin.reader_version,
        "encoder": encoder.description if encoder else None,
        "members": members,
        "adjustment": [None if math.isnan(value) else value for value in adjustment_of(predictor.members)],
        "ranges": origin.ranges.stored() if origin.ranges else None,
        "scores": {},
    }
    write_json(folder / CARD, card)
    if architectures:
        reopen(folder, origin)


def _network(role: str, model: nn.Module, plan: Plan, architectures: Mapping[str, Architecture]) -> Network:
    """A method's plain modules are the architectures that the site gave it."""
    if architectures and _built_as(role) not in architectures:
        raise ModelError(f"a method's networks are called private and proxy, and one is called {role!r}")
    return Network(model, architectures[_built_as(role)].name if architectures else None, seed_of(role, plan))


def reopen(folder: Path, origin: Origin) -> None:
    """Raises unless the site's own code rebuilds, from this folder, the predictor that was scored."""
    stored = Exported.open(folder)
    folders = {role: architecture.folder for role, architecture in origin.architectures.items()}
    members = [one | {"found_in": folders.get(_built_as(one["role"]))} for one in stored.members]
    replace(stored, members=members).heads(trust_code=True)
    # A timm model was built from these very weights when it was fetched, and importing timm takes many seconds.
    if (
        origin.encoder
        and not origin.encoder.card.name.startswith("timm/")
        and (folder / local_encoder.WEIGHTS).exists()
    ):
        stored.frozen_encoder(origin.encoder.code_dir, trust_code=True)


def seed_of(role: str, plan: Plan) -> int:
    return 0 if role in ("proxy", "linear") else derive(plan.seed, "private")


def _reading(site: Site) -> Tree:
    """The site's keys that new files are read by. One that holds a path belongs to this machine."""
    keys = site.model_dump(include=Site.model_fields.keys() - _NOT_READING, exclude_none=True, by_alias=False)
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
    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = model if on_cpu else copy.deepcopy(model).cpu()
        outputs: Tensor = model.eval()(inputs.reshape(2, *shape))
    return outputs.float()


def _built_as(role: str) -> str:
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
    members: list[MemberEntry]
    reader_version: int
    encoder: EncoderEntry | None
    #: All of model.json.
    card: ModelRecord

    @classmethod
    def open(cls, folder: Path) -> "Exported":
        if not (folder / CARD).exists():
            raise ModelError(f"{folder} is not a model folder: it has no {CARD}. A run's are in sites/NAME/model")
        card = cast(ModelRecord, read_versioned(folder / CARD, FORMAT_VERSION))
        task, reading = read_task(card["task"]), validate(Site, card["reading"])
        version, encoder = card.get("reader_version", 1), card.get("encoder")
        return cls(folder, task, card["scaling"], reading, card["members"], version, encoder, card)

    @property
    def cautions(self) -> list[str]:
        """For whoever uses the model."""
        return [SUSPECT_MODEL] if self.card.get("joining", {}).get("stayed_out") else []

    @property
    def point(self) -> OperatingPoint:
        return OperatingPoint.restore(
            self.card.get("operating_point"), self.task.classes, self.card.get("adjustment", ())
        )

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

    @property
    def unused(self) -> tuple[str, ...]:
        return tuple(self.card.get("unused", ()))

    def model(self, given: Given = None, code_dir: Path | None = None, trust_code: bool = False) -> nn.Module:
        return self.in_units(self.blend(given, code_dir, trust_code))

    def in_units(self, blend: nn.Module) -> nn.Module:
        return InUnits(blend, *target_scale(self.task, self.scaling)).eval() if self.task.scaled else blend

    def blend(self, given: Given = None, code_dir: Path | None = None, trust_code: bool = False) -> nn.Module:
        """Logits, or a regression target as it was scaled for training."""
        blend = self.heads(given, code_dir, trust_code)
        return Encoded(self.frozen_encoder(code_dir, trust_code), blend).eval() if self.encoder else blend

    def frozen_encoder(self, code_dir: Path | None, trust_code: bool) -> encoders.Frozen:
        assert self.encoder
        card, tensors = read_encoder(self.folder, self.encoder["fingerprint"])
        return self._encoder(card, tensors, self.encoder, code_dir, trust_code)

    def _encoder(
        self, card: encoders.Card, tensors: Tensors, entry: CodeEntry, code_dir: Path | None, trust_code: bool
    ) -> encoders.Frozen:
        if not trust_code and (setting := next(outside_code(card.config or {}), None)):
            raise untrusted(self.folder, setting)
        named = encoders.is_own(card.name) or ":" in card.name
        return encoders.build(card, tensors, self._admit(card.name, entry, code_dir, trust_code) if named else None)

    def heads(self, given: Given = None, code_dir: Path | None = None, trust_code: bool = False) -> Blend:
        """All but the encoder."""
        weights, note = tensorfile.load(self.folder / WEIGHTS)
        members, given = {}, {"linear": (given or {}).get("proxy"), **(given or {})}  # an app's has its proxy's form
        for entry in self.members:
            role, model = entry["role"], given.get(_built_as(entry["role"]))
            admit = partial(self._admit, entry=entry, code_dir=code_dir, trust_code=trust_code)
            encoder = partial(self._encoder, entry=entry, code_dir=code_dir, trust_code=trust_code)
            loading = Loading(self.task, self.features, admit, encoder, model)
            # Versions 1 and 2 have only networks, and version 2 keeps their buffers apart.
            kind, buffers = entry.get("kind", Network.kind), tensorfile.group(weights, f"{role}-buffers")
            tensors = tensorfile.group(weights, role) | tensorfile.nest({"buffers": buffers})
            try:
                model = predictor_class(kind).load(entry, tensors, loading)
            except (RuntimeError, AttributeError, KeyError) as error:
                detail = " ".join(str(error).split())
                raise ModelError(f"the {role} model no longer fits the weights in {self.folder}: {detail}") from None
            # Versions 1 and 2 have the offset on the card.
            offset = torch.tensor(entry["offset"]) if entry.get("offset") else weights.get(f"{role}-prior/offset")
            model = Ignoring(model, self.task, self.unused) if self.unused else model
            members[role] = Member(model, entry["weight"], offset, adjustment=self.point.adjustment)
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

    def _admit(self, name: str, entry: CodeEntry, code_dir: Path | None, trust_code: bool) -> Path | None:
        """Versions 1 and 2 say where the code was."""
        recorded = [Path(str(entry["found_in"]))] if entry.get("found_in") else []
        return admit(name, self.folder, code_dir, trust_code, [*recorded, self.folder, Path.cwd()])
