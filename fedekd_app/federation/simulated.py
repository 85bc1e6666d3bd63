"""Telling a simulated node from a real one, which no key of a real node's config may be able to fake."""

import sys
from collections.abc import Mapping

from fedekd_app.federation.allowlist import Scalar


class InProcess(dict[str, Scalar]):
    """The config of a node that a `DirectGrid` simulates."""


def under_ray(node: Mapping[str, Scalar]) -> bool:
    ray = sys.modules.get("ray")
    return set(node) == {"partition-id", "num-partitions"} and bool(ray and ray.is_initialized())


def is_simulated(node: Mapping[str, Scalar]) -> bool:
    return isinstance(node, InProcess) or under_ray(node)
