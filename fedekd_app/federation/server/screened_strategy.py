"""The server's side of the screening. It adds up the votes, and learns how many sites stay out."""

from collections.abc import Callable, Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import ARRAYS
from fedekd_app.federation.server.protected import ProtectedStrategy
from fedekd_app.federation.server.round_strategy import Ask, Exchange, Offers
from fedekd_app.federation.wire import to_record
from fedekd_app.methods.screening.ballot import blank_ballot
from fedekd_app.reporting.run_result import describe_stayed_out
from fedekd_app.site.standing import POLL, VOTE, VOTES, Screening
from fedekd_app.storage.tensorfile import Tensors, nest

_ATTEMPTS = 3


class ScreenedStrategy(ProtectedStrategy):
    plan: Settings

    def screen(self, grid: Grid, ask: Ask, checkpoint: Callable[[], None]) -> None:
        progress, plan = self.progress, self.plan
        if not plan.screens:
            return
        if not progress.votes:
            like = blank_ballot(plan.task, encoded=bool(plan.model.encoder))
            voters, progress.votes = self._total(grid, ask, VOTE, like)
            progress.screening = Screening(voters=voters)
            checkpoint()
        # Before any update is summed, so that no sum is left with too few real parts.
        if plan.privacy.secure_sum and not progress.screening.polled:
            polled, total = self._total(grid, ask, POLL, {"poll": torch.zeros(2, dtype=torch.float64)})
            members, samples = total["poll"].tolist()
            progress.screening = Screening(
                voters=progress.screening.voters, polled=polled, hidden=len(polled) - int(members)
            )
            progress.mean_samples = samples / max(members, 1)
            vars(self).pop("inquiry", None)  # the analyses need every site
            checkpoint()
        if hidden := progress.screening.hidden:
            notices.warn(describe_stayed_out(hidden))
            if (left := len(progress.screening.polled) - hidden) < FEWEST_IN_A_SUM:
                raise FederationError(
                    f"{hidden} site(s) stayed out, which leaves {left}, and a secure sum needs {FEWEST_IN_A_SUM}. Once "
                    "they have mended their data, or confirmed it, start again with --overwrite"
                )

    def _total(self, grid: Grid, ask: Ask, round: int, like: Tensors) -> tuple[tuple[str, ...], Tensors]:
        """The sites that answered, and their sum, which is of whole numbers. Asked again, a site gives the same."""
        fewest, attempt = self.quorum.to_aggregate, 0
        while True:
            self.exchange, names = Exchange(like=like), self.handshake(grid, wanted=fewest, needed=fewest)
            replies = ask(self._with_analyses(names, round, MessageType.TRAIN, ArrayRecord(), ConfigRecord()))
            try:
                parts = self._collect(round, replies)
            except FederationError as error:
                if (attempt := attempt + 1) == _ATTEMPTS:
                    remedy = "--resume once the same sites are back, or else start again with --overwrite"
                    raise FederationError(f"the screening before round 1 failed: {error}. {remedy}") from error
            else:
                votes = [own for own, _ in parts.values()]
                return tuple(parts), {key: torch.stack([own[key] for own in votes]).sum(0).round() for key in like}

    def _messages(
        self,
        names: Iterable[str],
        round: int,
        kind: str,
        arrays: ArrayRecord,
        config: ConfigRecord,
        cohort: Offers | None = None,
    ) -> dict[str, Message]:
        """The votes go to each site until it is known to have had them, however late it comes."""
        progress, messages = self.progress, super()._messages(names, round, kind, arrays, config, cohort)
        for name, message in messages.items():
            if progress.votes and not (cohort or name in progress.screening.polled or name in progress.accepted):
                message.content[ARRAYS] = ArrayRecord({**arrays, **to_record(nest({VOTES: progress.votes}))})
        return messages
