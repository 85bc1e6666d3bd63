"""The closed list of what may leave a site, which both ends of a message hold to."""

import re

WIRE_VERSION = 2
ARRAYS, METRICS, SITE, CONFIG = "arrays", "metrics", "site", "config"

ALLOWED_METRICS = frozenset({
    "num-examples", "num-validation", "num-test", "num-test-patients", "num-moved", "num-nodes", "threads",
    "train-loss", "proxy-loss", "gate-mean", "gate-low", "gate-high", "val-score", "val-local-score",
    "seconds", "cpu-seconds", "alone-seconds", "twin-seconds",
    "score", "local-score", "twin-score", "private-score",
    "delta-low", "delta-high", "delta-standard-error", "delta-reach",
    "accuracy", "balanced-accuracy", "auroc", "log-loss", "kappa", "rmse", "mae",
    "local-accuracy", "local-balanced-accuracy", "local-auroc", "local-log-loss", "local-kappa", "local-rmse",
    "local-mae",
    "blend-private", "blend-proxy", "blend-twin", "blend-linear", "fine-tuned-epochs", "fell-back",
})  # fmt: skip
ALLOWED_WORDS = {"precision": ("float32", "bfloat16"), "device": ("cpu", "cuda", "mps")}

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
    "state-unwritable": "cannot write to its state folder",
    "state-missing": "has lost its state for this experiment",
    "state-foreign": "holds state from another experiment, or from other data or settings",
    "state-damaged": "has a damaged checkpoint: --resume --rewind goes back to the round before",
    "outsider": "is not one of this experiment's sites",
}
REFUSAL = re.compile(r"fedekd:([a-z-]+):([\w.-]{0,64})")
