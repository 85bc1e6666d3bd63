"""Cross-validation's folds travel side by side in the same messages, so a round is still one exchange."""

import re
from collections.abc import Sequence

from fedekd_app.storage.tensorfile import Tensors, group, nest

_OF_A_FOLD = re.compile(r"fold-\d+/")


def pack(parts: Sequence[Tensors]) -> Tensors:
    """The last part is the exported fit's, and keeps its plain keys."""
    return nest({f"fold-{number}": part for number, part in enumerate(parts[:-1], 1)}) | parts[-1]


def unpack(tensors: Tensors, folds: int) -> list[Tensors]:
    last = {key: value for key, value in tensors.items() if not _OF_A_FOLD.match(key)}
    return [*(group(tensors, f"fold-{number + 1}") for number in range(folds)), last]
