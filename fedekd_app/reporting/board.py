"""A run's rounds as TensorBoard scalars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


def log_round(folder: Path, row: Mapping[str, Any]) -> None:
    scalars = {f"round/{key}": row[key] for key in ("seconds", "bytes_up", "bytes_down")}
    scalars |= {f"{key}/{name}": value for name, site in row["sites"].items() for key, value in site.items()}
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
    writer = EventFileWriter(str(folder))
    writer.add_event(Event(wall_time=row["finished_at"], step=row["round"], summary=summary))
    writer.close()
