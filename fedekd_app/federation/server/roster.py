"""The handshake: which node is which site. Node ids change; names don't."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSAL, REFUSALS, SITE
from fedekd_app.federation.internals import is_flowers_own, is_simulation, node_names
from fedekd_app.federation.wire import BadReplyError, Introduction, Refusal, read_introduction, refusal_in

_POLL_SECONDS = 0.02
_NODE_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_APPROVAL_SECONDS = 30.0


@dataclass
class Roster:
    #: The sites that belong. With None, any may join.
    expected: Sequence[str] | None
    #: The fingerprint of the encoder that a site must show.
    encoder: str = ""
    #: Whether a site must say how many samples it has.
    counted: bool = True
    nodes: dict[str, int] = field(default_factory=dict)
    #: What each site said of itself.
    introductions: dict[str, Introduction] = field(default_factory=dict)
    #: Told again and again which sites the server is waiting for.
    awaiting: Callable[[Collection[str]], None] = lambda sites: None
    #: When to greet a node next: never again once it has answered.
    _next_greeting: dict[int, float] = field(default_factory=dict)
    #: Greetings not yet answered, by message id.
    _pending: dict[str, int] = field(default_factory=dict)
    #: Before the start: why each site that refused did so.
    _refusals: dict[str | int, str] = field(default_factory=dict)
    _started: bool = False

    def assemble(
        self,
        grid: Grid,
        greeting: Callable[[int], Message],
        timeout: float,
        *,
        wanted: int,
        needed: int,
        among: Sequence[str] | None = None,
    ) -> list[str]:
        """The sites online, after greeting new nodes until there are `wanted`, or `needed` at the time limit."""
        among = among or self.expected
        deadline, looked = time.monotonic() + timeout, float("-inf")
        pending, refused_at = self._pending, float("inf")
        while True:
            now = time.monotonic()
            if now - looked >= _NODE_POLL_SECONDS or not pending:
                # A node registered under a name can answer to that name only.
                online, looked = node_names(grid), now
                if due := [node for node in online if self._next_greeting.get(node, 0) <= now]:
                    pending |= zip(grid.push_messages([greeting(node) for node in due]), due, strict=False)
                    self._next_greeting |= dict.fromkeys(due, float("inf"))
            for reply in grid.pull_messages(list(pending)) if pending else ():
                self._hear(pending.pop(reply.metadata.reply_to_message_id), reply, online)
            present = sorted(
                name for name, node in self.nodes.items() if node in online and (among is None or name in among)
            )
            refusals = self._refusals_among(among)
            if refusals and len(among or ()) - len(refusals) < needed:
                refused_at = min(refused_at, now)
                # A site can approve only a plan that has reached it, so the others' greetings get time to arrive.
                first, *others = refusals
                asks_approval = REFUSALS["unapproved"] in refusals[first]
                if not (asks_approval and pending and now < refused_at + _APPROVAL_SECONDS):
                    more = f". These refused too: {', '.join(map(str, others))}" if others else ""
                    raise FederationError(f"{refusals[first]}; its own log has the cause{more}")
            if not self._started and self.expected is None:
                # A simulation's nodes appear one by one, and each knows how many there will be.
                wanted = max([wanted, *(site.num_nodes or 0 for site in self.introductions.values())])
            # Once under way, no round waits for a newcomer: its greeting is collected before a later one.
            settled = self._started or not pending or (among is not None and len(present) == len(among))
            if (len(present) + len(refusals) >= wanted and settled) or now > deadline:
                break
            self.awaiting([name for name in among or () if name not in present])
            nearby = is_simulation(grid) or not is_flowers_own(grid)
            time.sleep(_POLL_SECONDS if pending and nearby else min(_NODE_POLL_SECONDS, timeout / 10))
        absent = ", ".join(name for name in among or self.nodes if name not in present)
        if len(present) < needed:
            raise FederationError(
                f"after {timeout:g} s only {len(present)} of the {needed} sites needed had joined"
                + (absent and f"; absent: {absent}")
                + f". {self._why_late(grid)}: federation.start-timeout sets how long to wait"
            )
        for refusal in refusals.values():
            notices.warn(f"{refusal}; its own log has the cause")
        if absent and not self._started:
            notices.warn(f"starting without {absent}")
        self._started = True
        return present

    def online(self, grid: Grid) -> set[str]:
        """A site counts from when its node connects, if that is registered under its name."""
        if is_simulation(grid):
            return set(self.expected or self.nodes)
        connected = node_names(grid)
        return {*connected.values(), *(name for name, node in self.nodes.items() if node in connected)}

    def awaiting_nodes(self, nodes: Collection[int]) -> None:
        self.awaiting([name for name, node in self.nodes.items() if node in nodes])

    def _why_late(self, grid: Grid) -> str:
        if not self._pending and not is_simulation(grid):
            return "The others are not connected"
        if is_simulation(grid) and not (self.nodes or self._refusals):
            return "Ray is still starting, or the first sites are still reading their data"
        return f"{len(self._pending)} node(s) have yet to answer, and may still be reading their data"

    def _refusals_among(self, among: Sequence[str] | None) -> dict[str | int, str]:
        others = set(self.expected or ()) - set(among or ())
        return {} if self._started else {who: text for who, text in self._refusals.items() if who not in others}

    def _hear(self, node: int, reply: Message, online: dict[int, str]) -> None:
        refusal = refusal_in(reply) if reply.has_error() else None
        try:
            introduction = Introduction() if refusal else read_introduction(reply, self.encoder, counted=self.counted)
        except BadReplyError as error:
            introduction, refusal = Introduction(), Refusal("error", _claimed_name(reply), str(error))
        name = refusal.name if refusal else _claimed_name(reply)
        who = f"site {name or online.get(node)}" if name or online.get(node) else f"node {node}"
        if refusal and refusal.code == "outsider":
            return
        if name and (objection := self._objection(node, name, online)):
            notices.warn(f"node {node} calls itself {name}, but {objection}; it is left out")
        elif refusal and refusal.code and not self._started:
            self._refusals[name or online.get(node) or node] = f"{who} {refusal.text}"
            self._next_greeting[node] = time.monotonic() + _RETRY_SECONDS
        elif refusal or not name:
            notices.warn(f"{who} {refusal.text if refusal else 'gave no valid name'}")
            self._next_greeting[node] = time.monotonic() + _RETRY_SECONDS
        else:
            self.nodes[name], self.introductions[name] = node, introduction
            for key in (name, node):
                self._refusals.pop(key, None)

    def _objection(self, node: int, name: str, online: dict[int, str]) -> str | None:
        if any(online.values()) and online.get(node) != name:
            return f"it is registered as {online.get(node) or 'no site'}"
        if self.expected is not None and name not in self.expected:
            return "no such site is in this experiment"
        if self.nodes.get(name, node) != node and self.nodes[name] in online:
            self._next_greeting[node] = time.monotonic() + _RETRY_SECONDS  # it may be that node, restarted
            return "another node that is online has that name"
        return None


def _claimed_name(reply: Message) -> str | None:
    site = reply.content.config_records.get(SITE)
    name = site.get("name") if site else None
    return name if isinstance(name, str) and REFUSAL.fullmatch(f"fedekd:name:{name}") else None
