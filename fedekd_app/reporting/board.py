"""A run's rounds as TensorBoard scalars."""

from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fedekd_app.storage.files import replacing
from fedekd_app.storage.records import RoundRow, figure


def log_round(folder: Path, row: RoundRow) -> None:
    """One whole file a round. TensorBoard's own writer works in a thread, which a full disk kills."""
    scalars = {f"round/{key}": figure(row, key) for key in ("seconds", "bytes_up", "bytes_down")}
    scalars |= {f"{key}/{name}": value for name, site in row["sites"].items() for key, value in site.items()}
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
    when = row["finished_at"]
    with replacing(folder / f"events.out.tfevents.{when:.6f}") as scratch, scratch.open("wb") as file:
        for event in (Event(file_version="brain.Event:2"), Event(step=row["round"], summary=summary)):
            event.wall_time = when
            RecordWriter(file).write(event.SerializeToString())
