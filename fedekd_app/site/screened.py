"""A site's part in the screening: what it makes of the others' votes."""

import json
import logging
from collections.abc import Collection

from fedekd_app.data.text import folded
from fedekd_app.errors import SettingsError
from fedekd_app.methods.screening.ballot import Portrait
from fedekd_app.methods.screening.mistakes import mistakes_of
from fedekd_app.site.standing import Standing
from fedekd_app.storage.tensorfile import Tensors

log = logging.getLogger("fedekd.site")


def judged(portrait: Portrait, votes: Tensors, *, voted: bool, confirmed: Collection[str]) -> Standing:
    ballot, answered = portrait.ballot(), set(map(folded, confirmed))
    if {key: own.shape for key, own in ballot.items()} != {key: total.shape for key, total in votes.items()}:
        raise SettingsError("the votes that were sent do not have the plan's keys and shapes")
    found = mistakes_of(portrait, {key: votes[key].float() - voted * ballot[key] for key in ballot})
    if not (found := [one for one in found if folded(_key(one.where)) not in answered]):
        return Standing()
    keys = json.dumps([*dict.fromkeys(_key(one.where) for one in found)], ensure_ascii=False)
    return Standing(
        (
            f"Site {portrait.cohort.site} stays out of every sum in this run, and learns from its own data alone.",
            *(one.text for one in found),
            f"Mend that, and ask for a new run. If the data are right, first add {keys} to this site's `confirmed`.",
            "A coordinator who compares the two runs' checkpoints can work out this site's own sums, as if there were "
            "no secure sum. If that is not acceptable, withdraw this site's approval of the plan.",
        )
    )


def _key(where: str) -> str:
    return f"{where}: unlike the others"


def announce(standing: Standing) -> None:
    if standing.advice:
        log.error("%s", "\n".join(standing.advice))
