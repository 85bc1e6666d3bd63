"""Our use of those parts of Flower that are not its public API, and every difference between its releases."""

from __future__ import annotations

import hmac
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices

if TYPE_CHECKING:  # the command line starts without Flower
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
    from flwr.app import Message, RecordDict
    from flwr.serverapp import Grid

#: The second is that of Flower's own SuperNode.
_SHORTEST_POLL_SECONDS, _NODE_POLL_SECONDS = 0.25, 3.0
#: The codes of an Error that a ClientApp caused: it failed to load, it raised, or a mod's precondition failed.
APP_FAILED = (1, 2, 6)
#: And that of one whose process ended.
APP_CRASHED = 8
#: Flower logs this, in this spelling, and then leaves the ServerApp waiting for sites that will never answer.
RAY_CRASH = re.compile(r"An exception occured!! (.*)")
_OLDEST_TO_LAUNCH = (1, 42)


def can_launch() -> bool:
    """Flower's programs and their options change with every release. The plug-in starts none of them."""
    return tuple(map(int, re.findall(r"\d+", version("flwr"))[:2])) >= _OLDEST_TO_LAUNCH


def check_launchable() -> None:
    if not can_launch():
        wanted = ".".join(map(str, _OLDEST_TO_LAUNCH))
        raise FedeKDError(
            f"this command needs Flower {wanted}, and {version('flwr')} serves only the plug-in: "
            f"pip install 'flwr[simulation]=={wanted}.*'"
        )


class _CauseLast(logging.Filter):
    """Flower logs a ServerApp's exception with its traceback, and then an exit code whose help names no cause."""

    told = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], FedeKDError):
            notices.fail(str(error))
            self.told = True
            return False
        return not (self.told and str(record.msg).startswith("Exit Code: "))


_CAUSE_LAST = _CauseLast()


def end_with_the_cause() -> None:
    """A run that a FedeKDError ends still counts as failed, and its log's last line is the cause."""
    logging.getLogger("flwr").addFilter(_CAUSE_LAST)


def is_simulation(grid: Grid) -> bool:
    return type(grid).__name__ == "InMemoryGrid"


def is_flowers_own(grid: Grid) -> bool:
    """These sleep for seconds between looks for replies."""
    return type(grid).__module__.startswith("flwr.")


def node_names(grid: Grid) -> dict[int, str]:
    """By id, for each node online: the name that it is registered under, or "". Older releases have no names."""
    if not hasattr(grid, "get_nodes"):
        return dict.fromkeys(grid.get_node_ids(), "")
    return {node.node_id: getattr(node, "name", "") for node in grid.get_nodes()}


def named_nodes(names: Mapping[int, str]) -> list[Any]:
    """What a Grid's `get_nodes` returns."""
    return [SimpleNamespace(node_id=node, name=name) for node, name in names.items()]


def allow_messages() -> None:
    """Outside a Flower runtime, newer releases make no Message without an identity."""
    with suppress(ModuleNotFoundError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def set_message_id(message: Message, id: str) -> None:
    vars(message.metadata)["_message_id"] = id


def serialised(content: RecordDict) -> bytes:
    from flwr.common.serde import recorddict_to_proto

    return bytes(recorddict_to_proto(content).SerializeToString())


def deserialised(data: bytes) -> RecordDict:
    from flwr.common.serde import recorddict_from_proto
    from flwr.proto.recorddict_pb2 import RecordDict as Proto

    return recorddict_from_proto(Proto.FromString(data))


def poll_seconds(waited: float, longest: float) -> float:
    """Each look costs the SuperLink a hundredth of a second, so looks grow rarer as a wait goes on."""
    return min(max(waited / 4, _SHORTEST_POLL_SECONDS), longest)


def answer_messages(
    address: str, authority: Path, key: EllipticCurvePrivateKey, answer: Callable[[Message, bytes], Message]
) -> None:
    """A SuperNode's loop on Flower's own connection, with no port, task or process for a message.

    `answer` gets each message and the app that was submitted. This returns if the connection ends.
    """
    from flwr.app import Message
    from flwr.supercore.exit import register_signal_handlers
    from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
    from flwr.supercore.inflatable.inflatable_object import no_object_id_recompute as hashed_once
    from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, push_objects
    from flwr.supercore.telemetry import EventType
    from flwr.supernode.fleet_http_connection import http_request_response

    register_signal_handlers(EventType.RUN_SUPERNODE_LEAVE, "The SuperNode has stopped.")
    log = logging.getLogger("flwr")
    with http_request_response(address, False, authority.read_bytes(), (key, key.public_key())) as connection:
        node, receive, send, get_run, get_fab, pull, push, confirm = connection
        log.info("SuperNode ID: %s", node)
        bundle_of = lru_cache(2)(lambda run: get_fab(get_run(run).fab_hash, run).content)

        def reply_to(run: int, tree: Any) -> None:
            message = pull_and_inflate_object_from_tree(
                tree, partial(pull, run), partial(confirm, run), return_type=Message, initial_backoff=0.1
            )
            set_message_id(message, tree.object_id)
            started, reply = time.monotonic(), answer(message, bundle_of(run))
            with hashed_once():
                set_message_id(reply, reply.object_id)
                wanted, session = send(reply, get_object_tree(reply), time.monotonic() - started)
                push_objects(get_all_nested_objects(reply), partial(push, run, session), object_ids_to_push=wanted)

        replied = -math.inf
        while True:
            if not (received := receive()):
                time.sleep(poll_seconds(time.monotonic() - replied, _NODE_POLL_SECONDS))
                continue
            try:
                reply_to(run := received[0].metadata.run_id, received[1])
            except Exception as error:  # as in Flower's own loop. Most often the run has been stopped
                log.warning("a message of run %s went unanswered: %r", run, error)
            replied = time.monotonic()


def superlink_with_credential(address: str) -> None:
    """Flower's SuperLink, whose Control API then takes only the token in $FLWR_HOME/credentials.yaml.

    Flower's command line sends that token by itself, but its open-source SuperLink has no plug-in that checks one.
    """
    from flwr.cli.auth_plugin.oidc_cli_plugin import OidcCliPlugin
    from flwr.common.constant import ACCESS_TOKEN_KEY
    from flwr.supercore.auth.typing import AccountAuthCredentials, AccountInfo
    from flwr.superlink import config_loader
    from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin

    stored = OidcCliPlugin(address)
    stored.load_tokens()
    if not (token := stored.access_token):
        stored.store_tokens(AccountAuthCredentials(token := secrets.token_urlsafe(32), "unused"))

    class TokenCheck(NoOpControlAuthnPlugin):
        def validate_tokens_in_metadata(
            self, metadata: Sequence[tuple[str, str | bytes]]
        ) -> tuple[bool, AccountInfo | None]:
            shown = str(dict(metadata).get(ACCESS_TOKEN_KEY, "")).encode()
            valid = hmac.compare_digest(shown, str(token).encode())
            return super().validate_tokens_in_metadata(metadata) if valid else (False, None)

    config_loader.load_control_authn_plugin = TokenCheck
    from flwr.superlink.cli.flower_superlink import flower_superlink

    flower_superlink()
