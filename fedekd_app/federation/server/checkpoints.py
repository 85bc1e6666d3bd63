"""The coordinator's checkpoints: the newest round, and the one before it."""

from dataclasses import dataclass
from pathlib import Path

from fedekd_app.config.identity import first_difference
from fedekd_app.config.plan import Plan
from fedekd_app.errors import DamagedStateError, ForeignStateError, MissingStateError, SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.server.progress import Progress
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import remove_scratch, round_files, round_in, set_aside
from fedekd_app.storage.tensorfile import Tensors, group, nest


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    settings: Plan
    durable: bool = True

    def save(self, weights: Tensors, progress: Progress) -> None:
        tensors, plain = progress.stored()
        tensors |= nest({"weights": weights})
        note = {
            "round": progress.round,
            "progress": plain,
            "settings": self.settings.identity(),
            "order": list(weights),
        }
        path = self.folder / f"round-{progress.round}.safetensors"
        if path.exists() and round_in(path) != progress.round:
            notices.warn(f"{path} is not round {progress.round}'s checkpoint; it is kept as {set_aside(path).name}")
        tensorfile.save(path, tensors, note, durable=self.durable)
        remove_scratch(self.folder)
        for round, stale in round_files(self.folder).items():
            if round not in (progress.round - 1, progress.round) and round_in(stale) == round:
                stale.unlink()

    def load(self, *, rewind: bool = False) -> tuple[Tensors, Progress]:
        paths = round_files(self.folder)
        for stray in sorted(set(self.folder.glob("round-*.safetensors")) - set(paths.values())):
            notices.warn(f"{stray} is not named as a checkpoint is, so it is left alone")
        if len(paths) < 1 + rewind:
            raise MissingStateError(f"{self.folder} holds no {'earlier ' * rewind}checkpoint to resume from")
        *earlier, (round, path) = list(paths.items())[: len(paths) - rewind]
        try:
            tensors, note = tensorfile.load(path)
        except DamagedStateError as error:
            offer = f"--resume --rewind goes on from {earlier[-1][1].name}" if earlier and not rewind else None
            raise DamagedStateError(f"{error}; {offer or 'restore it, or start again with --overwrite'}") from None
        if "progress" not in note or round_in(path) != round:
            raise ForeignStateError(f"{path} is a copy of another checkpoint: move it away, and --resume again")
        if difference := first_difference(note["settings"], self.settings.identity()):
            raise SettingsError(f"cannot resume with changed settings: {difference}")
        weights = group(tensors, "weights")
        progress = Progress.restore(tensors, note["progress"])
        return {key: weights[key] for key in note["order"]}, progress
