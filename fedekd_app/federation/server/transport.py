"""Sending messages and collecting replies with less waiting than Flower's `send_and_receive`."""

import time
from collections.abc import Callable

from flwr.app import Message
from flwr.serverapp import Grid

from fedekd_app.federation.internals import is_flowers_own, is_simulation, poll_seconds

# Flower's simulation collects new messages ten times a second, in node order rather than ours.
_DISPATCH_SECONDS = 0.11
_LONGEST_POLL_SECONDS = 1.0
# Each time, it goes through every waiting message once for every node. So a worker has no more than these waiting.
_BACKLOG = 6


def exchange(
    grid: Grid,
    messages: list[Message],
    timeout: float,
    *,
    workers: int | None = None,
    awaiting: Callable[[set[int]], None] | None = None,
) -> list[Message]:
    """With `workers`, for a simulation, messages go out in growing waves so that they start in the order given."""
    if not is_flowers_own(grid):
        return list(grid.send_and_receive(messages, timeout=timeout))
    started, pushed, next_wave = time.monotonic(), 0, 0.0
    waiting: set[str] = set()
    replies: list[Message] = []
    nodes: dict[str, int] = {}
    while (waiting or pushed < len(messages)) and (now := time.monotonic()) < started + timeout:
        if pushed < len(messages) and (now >= next_wave or not waiting):
            size = min(max(workers, pushed), _BACKLOG * workers - len(waiting)) if workers else len(messages)
            wave = messages[pushed : pushed + size]
            waiting.update(ids := list(grid.push_messages(wave)))
            nodes |= zip(ids, (message.metadata.dst_node_id for message in wave), strict=False)
            pushed, next_wave = pushed + len(wave), now + _DISPATCH_SECONDS
        for reply in grid.pull_messages(list(waiting)):
            waiting.discard(reply.metadata.reply_to_message_id)
            replies.append(reply)
        if waiting:
            if awaiting:
                awaiting({nodes[id] for id in waiting})
            # Each look costs the sites' cores a little, in proportion to the replies awaited.
            soon = min(0.005 * len(waiting), _DISPATCH_SECONDS)
            time.sleep(soon if is_simulation(grid) else poll_seconds(now - started, _LONGEST_POLL_SECONDS))
    return replies
