"""The coordinator's checkpoints: the newest round, and the one before it."""

from dataclasses import dataclass
from pathlib import Path

from fedekd_app import tensorfile
from fedekd_app.config.settings import Settings, first_difference
from fedekd_app.errors import DamagedStateError, MissingStateError, SettingsError
from fedekd_app.federation.server.progress import Progress
from fedekd_app.tensorfile import Tensors, group, nest


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    settings: Settings
    durable: bool = True

    def _paths(self) -> dict[int, Path]:
        return dict(
            sorted((int(path.stem.removeprefix("round-")), path) for path in self.folder.glob("round-*.safetensors"))
        )

    def save(self, weights: Tensors, progress: Progress) -> None:
        tensors, plain = progress.stored()
        tensors |= nest({"weights": weights})
        note = {"progress": plain, "settings": self.settings.identity(), "order": list(weights)}
        tensorfile.save(self.folder / f"round-{progress.round}.safetensors", tensors, note, durable=self.durable)
        kept = {self.folder / f"round-{round}.safetensors" for round in (progress.round - 1, progress.round)}
        for stale in set(self.folder.iterdir()) - kept:
            stale.unlink()

    def load(self, *, rewind: bool = False) -> tuple[Tensors, Progress]:
        paths = list(self._paths().values())
        if len(paths) < 1 + rewind:
            raise MissingStateError(f"{self.folder} holds no {'earlier ' * rewind}checkpoint to resume from")
        try:
            tensors, note = tensorfile.load(paths[-1 - rewind])
        except DamagedStateError as error:
            offer = f"; --resume --rewind goes on from {paths[-2].name}" if len(paths) > 1 and not rewind else ""
            raise DamagedStateError(f"{error}{offer}") from None
        if difference := first_difference(note["settings"], self.settings.identity()):
            raise SettingsError(f"cannot resume with changed settings: {difference}")
        weights = group(tensors, "weights")
        progress = Progress.restore(tensors, note["progress"])
        return {key: weights[key] for key in note["order"]}, progress
