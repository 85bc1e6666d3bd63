"""A site's state of format version 1, which had no alone arm, and whose twin sat out whenever its site did."""

from fedekd_app.site.arms import Note
from fedekd_app.site.fold import Fold
from fedekd_app.storage.tensorfile import Tensors, group, nest


def is_version_1(note: Note) -> bool:
    return "folds" not in note


def adopt(fold: Fold, tensors: Tensors, note: Note) -> list[Note]:
    """Load what still holds into a fold that has just begun; the other arms catch up. Returns the history."""
    if "joined" in fold.arms and note["history"]:
        joined = nest({"private": group(tensors, "private"), "tensors": group(tensors, "memory")})
        fold.arms["joined"].load(joined, {"fresh": False})
    rounds = note["twin"].get("rounds")
    if fold.twin and rounds and rounds == list(range(1, note["twin"]["trained"] + 1)):
        history = [{} if score is None else {"val-score": score} for score in note["twin"]["curve"]]
        fold.twin.load(nest({"private": group(tensors, "twin")}), {"fresh": False, "history": history})
    # Those validation scores were the twin's.
    return [
        entry | {"metrics": {key: value for key, value in entry["metrics"].items() if key != "val-local-score"}}
        for entry in note["history"]
    ]
