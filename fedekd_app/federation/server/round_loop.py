"""An experiment's exchanges from handshake to closing, with a checkpoint after every round."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedekd_app.config.settings import Settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSALS
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.monitor import Watch
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.protected import ProtectedStrategy
from fedekd_app.federation.server.round_strategy import Quorum, RoundStrategy
from fedekd_app.federation.server.transport import exchange
from fedekd_app.federation.wire import to_record, to_tensors
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.methods.registry import ignored_settings, protects_updates
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import describe_round
from fedekd_app.site.fold_packs import unpack
from fedekd_app.site.governance.consent import hash_of
from fedekd_app.site.shared_model import check_shared, first_broadcast, shared_architecture
from fedekd_app.storage.tensorfile import Tensors


def initial_weights(settings: Settings, cache: Path) -> Tensors:
    encoder = LocalEncoder.of(settings, cache)
    features = encoder.card.width if encoder else 0
    if settings.privacy.epsilon and (shared := shared_architecture(settings, features)):
        check_shared(settings, shared[0])
    return first_broadcast(settings, features, pretrained=True)


@dataclass
class RoundLoop:
    settings: Settings
    folder: RunFolder
    workers: int | None
    cache: Path
    twins: Path | None
    say: Callable[[str], None]

    def _strategy(self, grid: Grid, progress: Progress) -> RoundStrategy:
        names, least = self.settings.site_names, self.settings.federation.min_sites
        fewest = self.settings.fewest_replies
        places = {
            "sites": str(self.folder.path / "sites"),
            "cache": str(self.cache),
            "twins": self.twins and str(self.twins),
        }
        plan = self.settings
        if self.workers is None:  # across machines, one site's paths, names and spellings are not the others' to see
            plan = plan.model_copy(update={"sites": {name: site.as_sent() for name, site in plan.sites.items()}})
            places = {}
        given = (plan, Quorum(names, least or len(names), fewest, fewest), progress, json.dumps(places))
        return ProtectedStrategy(grid, *given) if protects_updates(self.settings) else RoundStrategy(*given)

    def run(
        self, grid: Grid, weights: Tensors, progress: Progress, checkpoints: Checkpoints, timing: dict[str, float]
    ) -> None:
        settings, strategy, arrays = self.settings, self._strategy(grid, progress), to_record(weights)
        timeout, started = settings.federation.round_timeout, time.perf_counter()
        if len(progress.closed) == len(settings.site_names):
            return
        exact = settings.unprotected()
        initial = initial_weights(exact, self.cache) if progress.round or exact != settings else weights
        strategy.initial = unpack(initial, settings.cross_validation)[-1]
        if encoder := LocalEncoder.of(settings, self.cache):
            strategy.roster.encoder = encoder.card.fingerprint
        if ignored := ignored_settings(settings):
            self.say(f"warning: {ignored}")
        watch = Watch(grid, strategy.roster, settings, [row["seconds"] for row in self.folder.rounds()])
        if self.twins is None:  # a study counts cells, several of which run at once
            strategy.roster.awaiting = watch.awaiting
        ask = partial(exchange, grid, timeout=timeout, workers=self.workers, awaiting=strategy.roster.awaiting_nodes)
        if progress.closed:
            self._await_the_rest(grid, strategy)
        else:
            if self.workers is None:
                plan = hash_of(settings)
                self.say(f"the plan's hash is {plan}. A site approves it with: fedekd approve SITE_FOLDER {plan}")
            self.say(f"{settings.method}: waiting for {len(settings.site_names)} site(s) to read their data")
            self.say(f"starting with {', '.join(strategy.begin(grid))}")
        self.folder.forget_rounds_after(progress.round)
        timing["startup_seconds"] = time.perf_counter() - started

        for round in range(progress.round + 1, settings.rounds + 1):
            if strategy.stopped:
                self.say(f"stopping after round {progress.round}: {settings.patience} round(s) brought no better score")
                break
            started = time.perf_counter()
            watch.begin(round)
            messages = list(strategy.configure_train(round, arrays, ConfigRecord(), grid))
            combined, _ = strategy.aggregate_train(round, ask(messages))
            arrays = combined or arrays
            self._stop_while_rewinding_helps(strategy, round)
            self.folder.log_round(line := strategy.exchange.row(round, time.perf_counter() - started))
            checkpoints.save(to_tensors(arrays), progress)
            if settings.runtime.tensorboard:
                from fedekd_app.reporting.board import log_round

                log_round(self.folder.path / "tensorboard", line)
            self.say(describe_round(line, settings))

        started = time.perf_counter()
        watch.begin(settings.rounds + 1)
        messages = list(strategy.configure_evaluate(settings.rounds, arrays, ConfigRecord(), grid))
        strategy.aggregate_evaluate(settings.rounds, ask(messages))
        if arrays:
            strategy.save_proxy(self.folder.proxy, to_tensors(arrays))
        checkpoints.save(to_tensors(arrays), progress)
        timing["closing_seconds"] = time.perf_counter() - started
        if absent := [name for name in settings.site_names if name not in progress.closed]:
            causes = "; ".join(f"{name} {strategy.exchange.left_out.get(name, 'is offline')}" for name in absent)
            text = f"not every site has its final model: {causes}. --resume lets them collect it"
            if len(progress.closed) < strategy.quorum.to_start:
                raise FederationError(text)
            notices.warn(text)

    @staticmethod
    def _stop_while_rewinding_helps(strategy: RoundStrategy, round: int) -> None:
        """One more checkpoint would replace the last one from which a site with damaged state can go on."""
        for name, why in strategy.exchange.left_out.items():
            if why == REFUSALS["state-damaged"] and strategy.progress.accepted.get(name) == round - 1:
                raise FederationError(f"site {name} {why}")

    def _await_the_rest(self, grid: Grid, strategy: RoundStrategy) -> None:
        """Only the sites that missed the closing exchange need be online for it."""
        rest = [name for name in self.settings.site_names if name not in strategy.progress.closed]
        self.say(f"waiting for {', '.join(rest)} to collect a final model")
        strategy.handshake(grid, among=rest, wanted=len(rest), needed=1)
