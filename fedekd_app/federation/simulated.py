"""Telling a simulated node from a real one, which no key of a real node's config may be able to fake."""

import sys
from collections.abc import Mapping
from typing import Any


class InProcess(dict[str, Any]):
    """The config of a node that a `DirectGrid` simulates."""


def under_ray(node: Mapping[str, Any]) -> bool:
    ray = sys.modules.get("ray")
    return set(node) == {"partition-id", "num-partitions"} and bool(ray and ray.is_initialized())


def is_simulated(node: Mapping[str, Any]) -> bool:
    return isinstance(node, InProcess) or under_ray(node)
