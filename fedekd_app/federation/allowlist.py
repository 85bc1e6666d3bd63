"""The closed list of what may leave a site, which both ends of a message hold to."""

import re

WIRE_VERSION = 3
ARRAYS, METRICS, SITE, CONFIG = "arrays", "metrics", "site", "config"
MASKED, GROUP_SUMS = "masked", "group-sums"
#: A value of a node's or a run's config.
Scalar = bool | int | float | str

ALLOWED_METRICS = frozenset({
    "num-examples", "num-validation", "num-test", "num-test-patients", "num-moved", "num-nodes", "threads",
    "num-groups-harmed",
    "train-loss", "proxy-loss", "gate-mean", "gate-low", "gate-high", "val-score", "val-local-score",
    "seconds", "cpu-seconds", "alone-seconds", "twin-seconds",
    "score", "local-score", "twin-score", "private-score",
    "delta-low", "delta-high", "delta-standard-error", "delta-reach",
    "accuracy", "balanced-accuracy", "auroc", "log-loss", "kappa", "rmse", "mae",
    "local-accuracy", "local-balanced-accuracy", "local-auroc", "local-log-loss", "local-kappa", "local-rmse",
    "local-mae", "calibration-ratio", "calibration-slope", "local-calibration-ratio", "local-calibration-slope",
    "harrell-c", "uno-c", "brier", "local-harrell-c", "local-uno-c", "local-brier",
    "blend-private", "blend-proxy", "blend-twin", "blend-linear", "blend-boosting", "blend-boosted",
    "fine-tuned-epochs", "fell-back", "stays-out", "stayed-out", "epsilon",
    "previous-score", "kept-previous", "batch-size",
})  # fmt: skip
#: A plug-in site's own code may add metrics of its own, each for two arms and two splits.
OWN_NAME, MOST_OWN_METRICS = r"\w[\w ./@-]{0,47}", 50
OWN_METRIC = re.compile(rf"own-(val-)?(local-)?{OWN_NAME}")
#: Under ε, or while a site stays out unnamed, a deployed site's list is only these. Under ε no site stays out.
HARMLESS_METRICS = frozenset({"threads", "epsilon", "stays-out"})
ALLOWED_WORDS = {
    "precision": ("float32", "bfloat16"),
    "device": ("cpu", "cuda", "mps"),
    "optimizer": ("own", "planned"),
}

_RULES = ("methods", "targets", "columns", "imports", "min-patients", "min-peers", "secure-sum", "max-epsilon")
#: All that the server learns of a failure. The cause stays in the site's own log.
REFUSALS = {
    "error": "hit an unexpected error",
    "settings": "cannot work with these settings",
    "data": "cannot use its data",
    "model": "cannot build or run its model",
    "encoder": "holds another encoder than the coordinator's: every encoder-weights must be a copy of one file",
    "device": "lacks the device that was asked for",
    "memory": "ran out of memory: lower runtime.workers, runtime.sites-per-gpu or the batch size",
    "diverged": "reached a loss that is not finite",
    "analysis": "cannot compute one of the plan's analyses, and its site.log says why",
    "state-unwritable": "cannot write to its state folder",
    "state-missing": "has lost its state for this experiment",
    "state-foreign": "holds state from another experiment, or from other data or settings",
    "state-damaged": "has a damaged checkpoint: --resume --rewind goes back to the round before",
    "earlier": "cannot go on from the earlier run with its present data or model",
    "lacks": "lacks other columns than the plan says: its site.toml and [sites.NAME] must give the same lacks",
    "outsider": "is not one of this experiment's sites",
    "ledger": "has a damaged ledger",
    "unapproved": "has not approved this plan: after `fedekd approve SITE_FOLDER HASH` there, --resume goes on",
    "peers": "cannot confirm the other sites of a secure sum from its peers.txt",
    "given": "has already given its one update for this round",
    "policy-submitted-code": "refuses the submitted app, which is not its installed release (policy.submitted-code)",
    **{f"policy-{rule}": f"refuses this plan by its policy.{rule}" for rule in _RULES},
}
REFUSAL = re.compile(r"fedekd:([a-z-]+):([\w.-]{0,64})")
