"""Everything that a setting can name: methods, energies, models and benchmarks.

Entries are references rather than imports, so that settings are checked without loading torch.
"""

from typing import TYPE_CHECKING, Any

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

MEDMNIST_SIDES = (28, 64, 128, 224)
_MEDMNIST_ADDRESS = "https://zenodo.org/records/10519652/files/{name}{size}.npz?download=1"
_ORGANS = (
    "bladder; femur-left; femur-right; heart; kidney-left; kidney-right; liver; lung-left; lung-right; pancreas; spleen"
)

#: MedMNIST's official files (Yang et al., 2023). Its own package would bring seven others, for this table alone.
#: By name: the channels, the classes in the order of their labels, and each side's MD5.
_MEDMNIST = {
    "bloodmnist": (
        3,
        "basophil; eosinophil; erythroblast; immature granulocytes(myelocytes, metamyelocytes and promyelocytes); "
        "lymphocyte; monocyte; neutrophil; platelet",
        "7053d0359d879ad8a5505303e11de1dc 2b94928a2ae4916078ca51e05b6b800b adace1e0ed228fccda1f39692059dd4c "
        "b718ff6835fcbdb22ba9eacccd7b2601",
    ),
    "breastmnist": (
        1,
        "malignant; normal, benign",
        "750601b1f35ba3300ea97c75c52ff8f6 742edef2a1fd1524b2efff4bd7ba9364 363e4b3f8d712e9b5de15470a2aaadf1 "
        "b56378a6eefa9fed602bb16d192d4c8b",
    ),
    "dermamnist": (
        3,
        "actinic keratoses and intraepithelial carcinoma; basal cell carcinoma; benign keratosis-like lesions; "
        "dermatofibroma; melanoma; melanocytic nevi; vascular lesions",
        "0744692d530f8e62ec473284d019b0c7 b70a2f5635c6199aeaa28c31d7202e1f 2defd784463fa5243564e855ed717de1 "
        "8974907d8e169bef5f5b96bc506ae45d",
    ),
    "octmnist": (
        1,
        "choroidal neovascularization; diabetic macular edema; drusen; normal",
        "c68d92d5b585d8d81f7112f81e2d0842 e229e9440236b774d9f0dfef9d07bdaf 0a97e76651ace45c5d943ee3f65b63ae "
        "abc493b6d529d5de7569faaef2773ba3",
    ),
    "organamnist": (
        1,
        _ORGANS,
        "68e3f8846a6bd62f0c9bf841c0d9eacc 2dcccc29b88e6da5a01161ef20cda288 eeae80d0a227a8d099027e1b3cfd3b60 "
        "50747347e05c87dd3aaf92c49f9f3170",
    ),
    "organcmnist": (
        1,
        _ORGANS,
        "b9ceb9546e10131b32923c5bbeaea2b1 3ce34a8724ea6f548e6db4744d03b6a9 773c1f009daa3fe5d9a2a201b2a7ed94 "
        "050f5e875dc056f6768abf94ec9995d1",
    ),
    "organsmnist": (
        1,
        _ORGANS,
        "9ab87b696fb54e2a387ebe992d6ed5f1 53a6d115339d874c25e309a994ff46d3 ded0c5fa01a95dc4978b956f613e9b8e "
        "b354719e553fbbb2513d5533f52a4cb1",
    ),
    "pathmnist": (
        3,
        "adipose; background; debris; lymphocytes; mucus; smooth muscle; normal colon mucosa; cancer-associated "
        "stroma; colorectal adenocarcinoma epithelium",
        "a8b06965200029087d5bd730944a56c1 55aa9c1e0525abe5a6b9d8343a507616 ac42d08fb904d92c244187169d1fd1d9 "
        "2c51a510bcdc9cf8ddb2af93af1eadec",
    ),
    "pneumoniamnist": (
        1,
        "normal; pneumonia",
        "28209eda62fecd6e6a2d98b1501bb15f 8f4eceb4ccffa70c672198ea285246c6 05b46931834c231683c68f40c47b2971 "
        "d6a3c71de1b945ea11211b03746c1fe1",
    ),
    "retinamnist": (
        3,
        "0; 1; 2; 3; 4",
        "bd4c0672f1bba3e3a89f0e4e876791e4 afda852cc34dcda56f86ad2b2457dbcc e48e916a24454daf90583d4e6efb1a18 "
        "eae7e3b6f3fcbda4ae613ebdcbe35348",
    ),
    "tissuemnist": (
        1,
        "Collecting Duct, Connecting Tubule; Distal Convoluted Tubule; Glomerular endothelial cells; Interstitial "
        "endothelial cells; Leukocytes; Podocytes; Proximal Tubule Segments; Thick Ascending Limb",
        "ebe78ee8b05294063de985d821c1c34b 123ece2eba09d0aa5d698fda57103344 61b955355d7425a89687b06cca3ce0c2 "
        "b077128c4a949f0a4eb01517f9037b9c",
    ),
}
MEDMNIST = tuple(_MEDMNIST)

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


def medmnist_info() -> dict[str, dict[str, Any]]:
    """Under the keys that the `medmnist` package uses."""
    info: dict[str, dict[str, Any]] = {}
    for name, (channels, classes, checksums) in _MEDMNIST.items():
        info[name] = {"n_channels": channels, "label": {str(n): text for n, text in enumerate(classes.split("; "))}}
        for side, checksum in zip(MEDMNIST_SIDES, checksums.split(), strict=True):
            size = "" if side == MEDMNIST_SIDES[0] else f"_{side}"
            info[name] |= {f"url{size}": _MEDMNIST_ADDRESS.format(name=name, size=size), f"MD5{size}": checksum}
    return info


def benchmark_settings(name: str) -> dict[str, Any]:
    """The settings that a benchmark's name brings with it."""
    if name in _BENCHMARKS:
        return _BENCHMARKS[name]
    info = medmnist_info()[name]
    outputs = _GRADES if name == "retinamnist" else {"classes": list(info["label"].values())}
    # The organ sets tell a left kidney from a right one.
    return {"task": {**outputs, "image": [info["n_channels"], 28, 28]}, **({} if "organ" in name else _MIRRORED)}
