"""Our use of those parts of Flower that are not its public API, and every difference between its releases."""

from __future__ import annotations

import hmac
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices

if TYPE_CHECKING:  # the command line starts without Flower
    from flwr.app import Context, Message
    from flwr.serverapp import Grid

_POLL_SECONDS = 0.25
#: The codes of an Error that a ClientApp caused: it failed to load, it raised, or a mod's precondition failed.
APP_FAILED = (1, 2, 6)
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


def answer_messages(address: str, secret: Path, answer: Callable[[Message, Context, bytes], Message]) -> NoReturn:
    """Do for a SuperNode in `--isolation process` what SuperExec and a new `flwr-clientapp` do for each message."""
    from flwr.common.constant import SubStatus
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
    from flwr.supercore.interceptors import (
        RuntimeTokenHttpInterceptor,
        RuntimeVersionHttpInterceptor,
        SuperExecAuthHttpInterceptor,
    )
    from flwr.supercore.retry import make_simple_http_retry_invoker
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

    def connect(credential: Any) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            server_address=address,
            insecure=True,
            root_certificates=None,
            interceptors=[RuntimeVersionHttpInterceptor(component_name="fedekd"), credential],
            retry_invoker=make_simple_http_retry_invoker(),
        )

    protected = frozenset({"/flwr.proto.Runtime/AcquireTask"})
    node = connect(SuperExecAuthHttpInterceptor(master_secret=secret.read_bytes(), protected_methods=protected))
    # The SuperNode waits for an answer to an agent's message too, so that is taken, to be refused.
    wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP, TaskType.AGENT_APP])
    token = ""
    while True:
        while not (token := token or node.AcquireTask(wanted).token):
            time.sleep(_POLL_SECONDS)
        with closing(connect(RuntimeTokenHttpInterceptor(token))) as task:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(task))
            heartbeat.start()
            fetch = _Fetch(task.PullObject, lambda: node.AcquireTask(wanted).token)
            vars(task)["PullObject"] = fetch
            try:
                message, context, _, bundle = pull_task_input(task)
            except _AbandonedError:
                # Were the task to fail or expire, Flower would queue a reply, and take it for the next message's.
                status = SubStatus.STOPPED
            else:
                push_message(task, answer(message, context, bundle.content), context)
                status = SubStatus.COMPLETED
            heartbeat.stop()
            push_task_output(task, None, status, "")
            token = fetch.next_token


class _AbandonedError(Exception):
    """The SuperNode will never have the whole of this message."""


@dataclass
class _Fetch:
    """Waits for each part of a message. If its run is stopped meanwhile, the SuperNode drops it without a word.

    No time limit could tell that from a slow line. But a SuperNode has one message at a time, so a newer task does.
    """

    pull: Callable[[Any], Any]
    acquire: Callable[[], str]
    next_token: str = ""
    #: Flower pulls several parts at once.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, request: Any) -> Any:
        while (response := self.pull(request)).object_found and not response.object_available:
            with self._lock:
                self.next_token = self.next_token or self.acquire()
            if self.next_token:
                raise _AbandonedError
            time.sleep(_POLL_SECONDS)
        return response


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
