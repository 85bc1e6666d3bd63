"""Sending messages and collecting replies with less waiting than Flower's `send_and_receive`."""

import time

from flwr.app import Message
from flwr.serverapp import Grid

# Flower's simulation collects new messages ten times a second, in node order rather than ours.
_DISPATCH_SECONDS = 0.11


def is_simulation(grid: Grid) -> bool:
    return type(grid).__name__ == "InMemoryGrid"


def exchange(grid: Grid, messages: list[Message], timeout: float, *, workers: int | None = None) -> list[Message]:
    """With `workers`, for a simulation, messages go out in growing waves so that they start in the order given."""
    if getattr(grid, "synchronous", False):
        return list(grid.send_and_receive(messages))
    started, pushed, next_wave = time.monotonic(), 0, 0.0
    waiting: set[str] = set()
    replies: list[Message] = []
    while (waiting or pushed < len(messages)) and (now := time.monotonic()) < started + timeout:
        if pushed < len(messages) and (now >= next_wave or not waiting):
            wave = messages[pushed : pushed + max(workers or len(messages), pushed)]
            waiting.update(grid.push_messages(wave))
            pushed, next_wave = pushed + len(wave), now + _DISPATCH_SECONDS
        for reply in grid.pull_messages(list(waiting)):
            waiting.discard(reply.metadata.reply_to_message_id)
            replies.append(reply)
        if waiting:
            # Each look costs the sites' cores a little, in proportion to the replies awaited.
            time.sleep(min(0.005 * len(waiting), _DISPATCH_SECONDS) if workers else 0.2)
    return replies
