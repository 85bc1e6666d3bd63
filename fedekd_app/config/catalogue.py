"""Everything that a setting can name: methods, energies, models and benchmarks.

Entries are references rather than imports, so that settings are checked without loading torch.
"""

from typing import TYPE_CHECKING, Any

from fedekd_app.config import medmnist
from fedekd_app.references import installed, named

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

BEST_METHOD = "fedekd-plus"
FEDEKD = ("fedekd", BEST_METHOD)
METHODS = {
    "fedekd": "fedekd_app.methods.fedekd:FedeKDMethod",
    "fedekd-plus": "fedekd_app.methods.fedekd:FedeKDMethod",
    "local": "fedekd_app.methods.local:LocalMethod",
    "fedavg": "fedekd_app.methods.fedavg:FedAvgMethod",
    "fedavg-ft": "fedekd_app.methods.baselines.fedavg_ft:FineTunedFedAvgMethod",
    "fedprox": "fedekd_app.methods.baselines.fedprox:FedProxMethod",
    "feddyn": "fedekd_app.methods.baselines.feddyn:FedDynMethod",
    "fml": "fedekd_app.methods.baselines.fml:FMLMethod",
    "fedtype": "fedekd_app.methods.baselines.fedtype:FedTypeMethod",
    "fedproto": "fedekd_app.methods.baselines.fedproto:FedProtoMethod",
    "fedkd": "fedekd_app.methods.baselines.fedkd:FedKDMethod",
    "pooled": "fedekd_app.methods.baselines.pooled:PooledMethod",
}

_PLUS = {
    "gate": {"trust": "learned"},
    "proxy": {"optimizer": "sgd", "lr": 0.03, "schedule": "cosine", "clip": 5.0, "shift": 0.0},
    "plus": {
        "prior": True,
        "label-weight": 0.75,
        "equal-steps": True,
        "drift": 0.9,
        "update-limit": 2.0,
        "blend": True,
    },
}
#: The settings that a method's name brings with it.
METHOD_SETTINGS: dict[str, dict[str, Any]] = {"fedekd-plus": _PLUS}

FINE_TUNE_LR = 1e-3
#: Each baseline declares its own keys of [baseline], and this checks them.
BASELINE_SETTINGS = "fedekd_app.methods.registry:baseline_settings"

KINDS = {
    "classification": "fedekd_app.tasks.classification:Classification",
    "regression": "fedekd_app.tasks.regression:Regression",
    "multi-label": "fedekd_app.tasks.multi_label:MultiLabel",
    "survival": "fedekd_app.tasks.survival:Survival",
}

ENERGIES = {
    "kl": "fedekd_app.distill.energies:disagreement",
    "entropy": "fedekd_app.distill.energies:entropy",
    "margin": "fedekd_app.distill.energies:margin",
    "feature": "fedekd_app.distill.energies:feature_distance",
    "placebo": "fedekd_app.distill.placebo:misassigned",
}
CLASSIFICATION_ENERGIES = ("entropy", "margin")

#: An encoder's name and local weights to the images that it was trained on. Only its library knows.
ENCODERS_IMAGE = "fedekd_app.models.encoders:own_image"

PARTITIONS = ("label", "quantity", "inputs", "covariate", "column", "iid")
IMAGE_SHIFTS = ("invert", "fade", "blur", "rotate", "noise")

TABLE_MODELS = ("linear", "mlp-small", "mlp", "mlp-large", "mlp-ws")
IMAGE_MODELS = ("cnn-small", "cnn-medium", "cnn", "cnn-large", "cnn-ws", "resnet18", "resnet34", "resnet50")

MEDMNIST = tuple(medmnist.medmnist_info())
MEDMNIST_SIDES = medmnist.SIDES

_FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_DIABETES = ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"]
_GRADES = {"kind": "regression", "target": "grade", "scale": {"grade": [1.5, 1.0]}}
_MIRRORED = {"train": {"flip": True}, "proxy": {"flip": True}}

_BENCHMARKS: dict[str, dict[str, Any]] = {
    "digits": {"task": {"classes": list("0123456789"), "image": [1, 8, 8]}},
    "diabetes": {
        "task": {
            "kind": "regression",
            "target": "progression",
            "numeric": _DIABETES,
            "scale": {"progression": [150.0, 75.0]},
        }
    },
    "fashion-mnist": {"task": {"classes": _FASHION, "image": [1, 28, 28]}, **_MIRRORED},
    "cifar-10": {"task": {"classes": _CIFAR, "image": [3, 32, 32]}, **_MIRRORED},
    "diabetic-retinopathy": {"task": {**_GRADES, "image": [3, 64, 64]}, **_MIRRORED},
    "busi": {"task": {"classes": ["normal", "benign", "malignant"], "image": [1, 128, 128]}, **_MIRRORED},
    "oct-dme": {"task": {"classes": ["no", "yes"], "target": "DME", "image": [1, 128, 128]}, **_MIRRORED},
}
#: Benchmarks that users download by hand, as image files that any size can be read from.
COLLECTIONS = ("diabetic-retinopathy", "busi", "oct-dme")
BENCHMARKS = (*_BENCHMARKS, *MEDMNIST)


def kind_named(kind: object) -> "type[Task]":
    """Raises ValueError for one that is neither built in nor installed."""
    try:
        found: type[Task] = named("fedekd.tasks", str(kind or "classification"), KINDS)
    except KeyError:
        raise ValueError(
            f"kind {kind!r} is unknown; choose from {', '.join(installed('fedekd.tasks', KINDS))}"
        ) from None
    return found


def task_of(given: Any) -> Any:
    """A [task] table as its kind's class."""
    return kind_named(given.get("kind")).model_validate(given) if isinstance(given, dict) else given


def benchmark_settings(name: str) -> dict[str, Any]:
    """The settings that a benchmark's name brings with it."""
    if name in _BENCHMARKS:
        return _BENCHMARKS[name]
    info = medmnist.medmnist_info()[name]
    outputs = _GRADES if name == "retinamnist" else {"classes": list(info["label"].values())}
    # The organ sets tell a left kidney from a right one.
    return {"task": {**outputs, "image": [info["n_channels"], 28, 28]}, **({} if "organ" in name else _MIRRORED)}
