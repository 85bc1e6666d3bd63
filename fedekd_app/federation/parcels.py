"""A message's records as one. Flower makes a request of each record and two of each array, on every hop."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Message, RecordDict

from fedekd_app.federation.allowlist import CONFIG
from fedekd_app.federation.internals import deserialised, serialised

if TYPE_CHECKING:  # a site has no use for it
    from flwr.serverapp import Grid

_PARCEL = "fedekd-parcel"
_PIECE_BYTES = 5 * 2**20  # as Flower cuts an array, and so within the gateway's limit


def wrapped(message: Message) -> Message:
    """In place. The config stays outside, so that the SuperLink holds a broadcast once for all the sites."""
    if message.has_content():
        records = dict(message.content)
        outside = {CONFIG: records.pop(CONFIG)} if CONFIG in records else {}
        data = serialised(RecordDict(records))
        # Flower refuses two equal records, so each piece names its place.
        pieces = {f"{_PARCEL}-{at}": data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)}
        message.content = RecordDict(outside | {name: ConfigRecord({name: piece}) for name, piece in pieces.items()})
    return message


def unwrap(message: Message) -> bool:
    """In place, if it is a parcel. One that cannot be read stays as it is, and is refused as no message of ours."""
    with suppress(Exception):  # whatever the decoders raise on these bytes
        records, pieces = dict(message.content), list[bytes]()
        while (name := f"{_PARCEL}-{len(pieces) * _PIECE_BYTES}") in records:
            pieces.append(records.pop(name)[name])  # type: ignore[arg-type]
        if pieces:
            message.content = RecordDict(records | dict(deserialised(b"".join(pieces))))
            return True
    return False


def in_parcels(grid: "Grid") -> "Grid":
    """In place. It is for our own ClientApp: a plug-in's handlers and mods read the records themselves."""
    push, pull = grid.push_messages, grid.pull_messages

    def pull_messages(ids: Iterable[str]) -> list[Message]:
        for reply in (replies := list(pull(ids))):
            unwrap(reply)
        return replies

    vars(grid).update(push_messages=lambda messages: push(list(map(wrapped, messages))), pull_messages=pull_messages)
    return grid
