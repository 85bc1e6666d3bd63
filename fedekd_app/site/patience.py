"""Early stopping. The server follows this rule for the federation, and after that each lone arm for itself."""

from collections.abc import Sequence

from fedekd_app.config.plan import Plan
from fedekd_app.evaluation.metrics import METRICS


def stalled(plan: Plan, scores: Sequence[float]) -> bool:
    """Whether the last `patience` validation scores, one a round, all failed to better an earlier one."""
    if not plan.patience or len(scores) <= plan.patience:
        return False
    merits = [METRICS[plan.task.metric].sign * score for score in scores]
    return max(merits[-plan.patience :]) <= max(merits[: -plan.patience])
