"""A site's state of format version 1, which had no alone arm, and whose twin sat out whenever its site did."""

from fedekd_app.site.fold import Fold
from fedekd_app.site.store import ArmState, SiteState, Turn
from fedekd_app.storage.tensorfile import Tensors, group, nest


def adopt(fold: Fold, tensors: Tensors, state: SiteState) -> list[Turn]:
    """Load what still holds into a fold that has just begun; the other arms catch up. Returns the history."""
    if "joined" in fold.arms and state.history:
        joined = nest({"private": group(tensors, "private"), "tensors": group(tensors, "memory")})
        fold.arms["joined"].load(joined, ArmState())
    twin = state.twin
    if fold.twin and twin and twin.rounds and twin.rounds == list(range(1, twin.trained + 1)):
        history = [{} if score is None else {"val-score": score} for score in twin.curve]
        fold.twin.load(nest({"private": group(tensors, "twin")}), ArmState(history=history))
    for turn in state.history:
        turn.metrics.pop("val-local-score", None)  # those were the twin's
    return state.history
