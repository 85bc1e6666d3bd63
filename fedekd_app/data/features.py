"""An encoder's features, kept by each image's content, so that no image is encoded twice."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from fedekd_app.data.pool import in_chunks
from fedekd_app.errors import StateError

_PROGRESS_SECONDS = 5.0
_PATIENCE_SECONDS = 600.0  # for another site's turn to write

log = logging.getLogger("fedekd.site")


def features_of(
    images: np.ndarray, rows: np.ndarray, width: int, store: Path, encode: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`store` is this encoder's alone. What is encoded stays in it, even if the rest is cut short."""
    features, done, told = np.empty((len(rows), width), np.float32), 0, time.monotonic()
    try:
        store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(store, timeout=_PATIENCE_SECONDS)) as known:
            known.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, vector BLOB NOT NULL)")
            for chunk in in_chunks(images, rows):
                keys = [hashlib.sha256(image).digest() for image in chunk]
                if new := {key: place for place, key in enumerate(keys) if _stored(known, key) is None}:
                    vectors = map(np.ndarray.tobytes, encode(chunk[list(new.values())]))
                    with known:
                        known.executemany(
                            "INSERT OR IGNORE INTO features VALUES (?, ?)", zip(new, vectors, strict=True)
                        )
                features[done : done + len(keys)] = [_stored(known, key) for key in keys]
                done += len(keys)
                if time.monotonic() - told > _PROGRESS_SECONDS:
                    log.info("encoded %d of %d images", done, len(rows))
                    told = time.monotonic()
    except (sqlite3.OperationalError, OSError) as error:
        raise StateError(f"cannot write {store}: {error}; FEDEKD_CACHE_DIR moves it") from error
    except sqlite3.DatabaseError as error:
        raise StateError(f"{store} is damaged ({error}): delete it, and the images are encoded again") from error
    return features


def _stored(known: sqlite3.Connection, key: bytes) -> np.ndarray | None:
    row = known.execute("SELECT vector FROM features WHERE image = ?", [key]).fetchone()
    return row and np.frombuffer(row[0], np.float32)
