"""What an earlier run left at a site, for the run that goes on from it. It is only ever read."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from fedekd_app.config.identity import DICTIONARY
from fedekd_app.config.settings import Settings
from fedekd_app.data.pool import SPLITS, TEST, VALIDATION, Selection
from fedekd_app.data.scaling import Scaling
from fedekd_app.data.site_data import SiteData
from fedekd_app.data.splits.register import Register
from fedekd_app.data.tables.rows import narrowed
from fedekd_app.errors import EarlierError
from fedekd_app.inference.export import CARD, Exported, checksum_of
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.models.wrappers import Member
from fedekd_app.site.arms import Arm, SoloArm
from fedekd_app.site.configured.record import load_outputs, predictor_folder
from fedekd_app.site.outcome import Previous
from fedekd_app.site.store import SiteState
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import RESULT_VERSION, read_versioned, round_files
from fedekd_app.storage.records import SnapshotNote, StateNote
from fedekd_app.storage.tensorfile import Tensors, group
from fedekd_app.tasks.task import Columns

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class EarlierSite:
    home: Path

    @classmethod
    def find(cls, settings: Settings, name: str, state: Path | None) -> "EarlierSite | None":
        """`state` is a deployed site's folder. A site that never took part has nothing to find."""
        if not (settings.earlier and (experiment := settings.earlier.sites.get(name))):
            return None
        home = state / experiment if state else _simulated(settings.earlier.dir, experiment) / "sites" / name
        if not (home / "state" / "data.safetensors").exists():
            raise EarlierError(
                f"this site took part in the experiment {experiment}, and {home} no longer says which patients were "
                "trained on: restore that folder"
            )
        return cls(home)

    def fit(self, fold: int | None) -> "EarlierFit":
        """A fold of its cross-validation, or the fit that was exported."""
        return EarlierFit(self, fold)

    @cached_property
    def state(self) -> tuple[Tensors, StateNote]:
        """The last that holds the arms, which the closing exchange's does not."""
        for path in reversed(round_files(self.home / "state").values()):
            tensors, note = tensorfile.load(path)
            if note["round"] <= note["stamp"]["rounds"]:
                return tensors, cast(StateNote, note)
        raise EarlierError(f"{self.home / 'state'} no longer holds the earlier run's models: restore it")

    def check(self, settings: Settings, private: str, encoder: LocalEncoder | None, own: Sequence[str]) -> None:
        stamp = self.state[1]["stamp"]
        changeable = ("task.metric", *DICTIONARY)
        before = {key: stamp[key] for key in stamp if key.startswith("task.") and not key.startswith(changeable)}
        before |= {"the private model": stamp["private model"], "the encoder's hash": stamp.get("encoder", "")}
        before["own-columns"] = list(self.fit(None).own)
        now = settings.identity() | {
            "own-columns": list(own),
            "the private model": private,
            "the encoder's hash": encoder.card.fingerprint if encoder else "",
        }
        if changed := [
            f"{key} was {was!r} and is now {now.get(key)!r}" for key, was in before.items() if now.get(key) != was
        ]:
            raise EarlierError(f"this site cannot go on from {self.home}: {changed[0]}")


@dataclass(frozen=True)
class EarlierFit:
    site: EarlierSite
    fold: int | None

    @property
    def _path(self) -> Path:
        return self.site.home / "state" / f"data{'' if self.fold is None else f'-fold-{self.fold + 1}'}.safetensors"

    @cached_property
    def _snapshot(self) -> SnapshotNote:
        return cast(SnapshotNote, tensorfile.load(self._path)[1])

    @cached_property
    def register(self) -> Register:
        return Register.read(self._path)

    @property
    def scaling(self) -> Scaling:
        return {name: (centre, scale) for name, (centre, scale) in self._snapshot["scaling"].items()}

    @property
    def own(self) -> Columns:
        return dict(self._snapshot.get("own", ()))

    @cached_property
    def model(self) -> Exported | None:
        """None if the site missed the closing exchange."""
        return self._exported("final")

    def _exported(self, arm: str) -> Exported | None:
        folder = predictor_folder(self.site.home, arm, self.fold)
        return Exported.open(folder) if (folder / CARD).exists() else None

    def check_unchanged(self, data: SiteData) -> None:
        """For a site's share of a data set that is partitioned."""
        if data.checksum != self._snapshot["checksum"]:
            raise EarlierError(
                "these samples are not shared out as in the earlier run, so one that was trained on could be tested "
                "on: keep its data, sites, seed and folds"
            )

    @cached_property
    def _tensors(self) -> Tensors:
        tensors = self.site.state[0]
        return tensors if self.fold is None else group(tensors, f"fold-{self.fold + 1}")

    def _private_weights(self, role: str) -> Tensors:
        """Release 0.1 had no alone arm, so the twin stands in, which had also learned alone."""
        first = SiteState.model_validate(self.site.state[1]).is_version_1
        old = {"joined": "private"}.get(role, "twin") if first else f"{role}/private"
        return group(self._tensors, f"{old}/model")

    def inherit(self, arms: Mapping[str, Arm], *, alones_proxy: bool) -> None:
        for role, arm in arms.items():
            if weights := self._private_weights(role):
                _load(arm.state.private.model, weights)
                arm.state = replace(arm.state, fresh=False)
            if isinstance(arm, SoloArm) and alones_proxy:
                arm.broadcast = group(self._tensors, f"{role}/broadcast") or arm.broadcast

    def previous(
        self, data: SiteData, new_private: Callable[[], nn.Module], code_dir: Path | None, device: torch.device
    ) -> dict[str, Previous]:
        """The "final" predictor, and the "alone" one where there was that arm."""
        if not self.model:
            return {}

        def stored(arm: str, model: Exported) -> Previous:
            return self._validated(arm, model.heads(None, code_dir, trust_code=True).to(device).members, data)

        previous = {"final": stored("final", self.model)}
        if alone := self._exported("alone"):
            previous["alone"] = stored("alone", alone)
        elif weights := self._private_weights("twin"):
            _load(twin := new_private(), weights)
            previous["alone"] = Previous({"twin": Member(twin)}, np.zeros(0, int), np.zeros(0))
        return previous

    def _validated(self, arm: str, members: dict[str, Member], data: SiteData) -> Previous:
        """Its linear members were fitted on its validation rows too, so there its stored outputs stand in."""
        assert self.model
        home = self.site.home
        stored = load_outputs(home, self.model.task, checksum_of(home / "model")).get("validation")
        if not stored or (self.fold is None and stored.folds.any()):
            return Previous(members, np.zeros(0, int), np.zeros(0))
        outputs = stored.outputs[arm][stored.folds == (self.fold or 0)]
        if not data.register:
            return Previous(members, np.arange(len(outputs)), outputs)
        place = {key: at for at, key in enumerate(_validation_inputs(self.register))}
        now = _validation_inputs(data.register)
        rows = np.flatnonzero([key in place for key in now])
        return Previous(members, rows, outputs[[place[key] for key in now[rows]]])


def check_not_anothers(
    settings: Settings, selections: Mapping[str, Selection], own: Columns, state: Path | None
) -> None:
    """A site that was renamed, or took in another's patients, would test on what the proxy has learned from."""
    assert settings.earlier
    for name in sorted(settings.earlier.sites.keys() - settings.site_names):
        try:
            absent = EarlierSite.find(settings, name, state)
        except EarlierError:  # its folder is elsewhere, as in a deployment it usually is
            continue
        if not absent or (state and absent.state[1]["stamp"]["site"] != name):
            continue
        fit = absent.fit(None)
        if not fit.own.keys() <= own.keys():  # its rows are known by all their cells, and these have others
            continue
        ours, theirs = (settings.task.with_columns(columns) for columns in (own, fit.own))
        known = 0
        for pool, rows, _ in (selections[split] for split in SPLITS):
            as_theirs = replace(pool, inputs=narrowed(ours, theirs, pool.inputs))
            known += fit.register.learned_among(theirs, fit.scaling, as_theirs, rows)
        if 2 * known > (fit.register.splits[~fit.register.gone] < TEST).sum():
            raise EarlierError(
                f"{known:,} of its samples were learned from at the site {name}, and could now be tested on: "
                "keep that name for them"
            )
        if known:
            log.warning("%d of its samples are the same as ones that were learned from at the site %s", known, name)


def _validation_inputs(register: Register) -> np.ndarray:
    return np.asarray(register.keys[(register.splits == VALIDATION) & ~register.gone, Register.INPUT])


def _load(model: nn.Module, weights: Tensors) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise EarlierError(
            f"the private model no longer fits its earlier weights: {' '.join(str(error).split())}"
        ) from None


def _simulated(folder: Path | None, experiment: str) -> Path:
    """A site that sat some runs out has its folder further back."""
    seen = set()
    while folder and folder not in seen and (folder / "result.json").exists():
        seen.add(folder)
        result = read_versioned(folder / "result.json", RESULT_VERSION)
        if result["experiment"] == experiment:
            return folder
        folder = (before := result["config"].get("earlier")) and Path(before["dir"])
    raise EarlierError(f"this site last took part in the experiment {experiment}, which is no longer in {folder}")
