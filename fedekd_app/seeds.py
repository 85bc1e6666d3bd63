"""All randomness derives from the experiment's seed and a label, never from the order of events."""

import hashlib


def derive(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
