"""The sites' sums by group, from their closing replies to the federation's result for each group."""

from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import Message

from fedekd_app.config.plan import Plan
from fedekd_app.evaluation import subgroups
from fedekd_app.evaluation.results import GroupResult
from fedekd_app.federation.allowlist import GROUP_SUMS, METRICS
from fedekd_app.federation.wire import BadReplyError
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.release import WEIGHT, checked

_LARGEST = 1e100


def read_part(reply: Message, plan: Plan) -> list[float]:
    """Empty where the site sent none."""
    if (part := reply.content.metric_records[METRICS].get(GROUP_SUMS)) is None:
        return []
    count, masked = subgroups.count_of_sums(plan.task), plan.privacy.secure_sum
    length, kind, limit = (
        (fixedpoint.length(checked(np.zeros(count))), int, 2**63) if masked else (count, float, _LARGEST)
    )
    if not (isinstance(part, list) and len(part) == length):
        raise BadReplyError("sent sums of other groups than the plan's")
    if not all(isinstance(one, kind) and -limit <= one < limit for one in part):
        raise BadReplyError("sent sums by group that are not finite numbers of a plausible size")
    return list(part)


def groups_of(plan: Plan, parts: Mapping[str, Sequence[float]]) -> list[GroupResult]:
    """Empty where there is no total: a secure sum needs every site's part."""
    if not parts:
        return []
    if plan.privacy.secure_sum:
        words = fixedpoint.total(np.array(part, np.int64).view(np.uint64) for part in parts.values())
        total = fixedpoint.decode(words, checked(np.zeros(subgroups.count_of_sums(plan.task))), len(parts))
        if total[WEIGHT] != len(parts):
            return []
        totals = total[subgroups.BY_GROUP].numpy()
    else:
        totals = np.sum([parts[name] for name in sorted(parts)], 0)
    return subgroups.combined(plan.task, totals, independent=not plan.shared_test_set)
