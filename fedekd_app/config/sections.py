"""The tables of a settings file. `docs/reference/settings.md` describes each key."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fedekd_app.config import catalogue

MAX_SIDE = 4096
MAX_SITES = 10_000
MAX_FOLDS = 20
SMALLEST_CELL = 5  # a sum over fewer patients would come close to giving them away
FEWEST_IN_A_SUM = 3  # of two, each could work out the other's part
_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")

#: Plans are named by a digest of their settings, which a key that is unused must not change.
IF_SET = Field(exclude_if=lambda value: value in (None, {}))


def suggest(word: str, options: Iterable[str]) -> str:
    options = list(options)
    close = difflib.get_close_matches(word.lower(), options, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(options)}"


def one_of(options: Iterable[str], *, or_reference: bool = False) -> AfterValidator:
    def check(name: str) -> str:
        if name not in options and not (or_reference and _REFERENCE.fullmatch(name)):
            raise ValueError(f"{name!r} is unknown; {suggest(name, options)}")
        return name

    return AfterValidator(check)


def _model_name(name: str) -> str:
    zoo = catalogue.IMAGE_MODELS + catalogue.TABLE_MODELS
    if name in zoo or name.startswith(("timm/", "timm-pretrained/")) or _REFERENCE.fullmatch(name):
        return name
    raise ValueError(f"{name!r} is not a zoo model, timm/NAME or module:factory; {suggest(name, zoo)}")


def _encoder_name(name: str) -> str:
    if re.fullmatch(r"timm/\w[\w.-]*|hf/\w[\w.-]*/\w[\w.-]*", name) or _REFERENCE.fullmatch(name):
        return name
    raise ValueError(f"{name!r} is not timm/NAME, hf/ORG/NAME or module:factory")


def _site_name(name: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name):
        raise ValueError(f"{name!r} cannot name a site: use up to 64 letters, digits, '.', '_' and '-'")
    return name


def _device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name):
        raise ValueError(f"{name!r} is not auto, cpu, cuda, cuda:N or mps")
    return name


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def refuse_repeats(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(name.strip().casefold() for name in names).items() if count > 1]
    if repeated:
        raise ValueError(f"{what} lists {repeated[0]!r} twice (letter case does not count)")


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Momentum = Annotated[Real, Field(ge=0, lt=1)]
Epsilon = Annotated[Real, Field(ge=0.01, le=100)]
Delta = Annotated[Real, Field(ge=1e-12, le=0.01)]
Side = Annotated[Whole, Field(ge=1, le=MAX_SIDE)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
ModelName = Annotated[str, AfterValidator(_model_name)]
Device = Annotated[str, AfterValidator(_device_name)]
SiteName = Annotated[str, AfterValidator(_site_name)]
ExperimentName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$")]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class Data(Section):
    """A benchmark, and how it or the user's [source] is partitioned among the sites."""

    name: Annotated[str, one_of(catalogue.BENCHMARKS)] | None = None
    dir: Path | None = None
    sites: Annotated[Count, Field(le=MAX_SITES)] | None = None
    partition: Annotated[str, one_of(catalogue.PARTITIONS, or_reference=True)] = "label"
    column: Annotated[str | None, IF_SET] = None
    alpha: Positive = 0.5
    samples: Count | None = None
    min_samples: Annotated[Whole, Field(ge=5)] = 20
    unlabelled: Annotated[Whole, Field(ge=0)] = 0
    test: Literal["split", "official", "shared", "validation"] = "split"


class Models(Section):
    private: Annotated[tuple[ModelName, ...], BeforeValidator(_listed), Field(min_length=1)] = ("cnn",)
    proxy: ModelName = "cnn-small"
    encoder: Annotated[str, AfterValidator(_encoder_name)] | None = None
    encoder_weights: Path | None = None
    #: 3 takes several depths, and 2 the last alone. A run that release 0.2 began has 1, and keeps its features.
    encoder_version: Annotated[Literal[1, 2, 3] | None, IF_SET] = None
    code_dir: Path | None = None


class Training(Section):
    """How one model is trained."""

    epochs: Count = 2
    batch_size: Count = 16
    #: A site with more batches than this in an epoch makes them larger.
    batches: Annotated[Count | None, IF_SET] = None
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Positive = 3e-3
    momentum: Momentum = 0.9
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "constant"] = "cosine"
    clip: NonNegative = 0.0
    shift: Annotated[Real, Field(ge=0, le=0.5)] = 0.075
    flip: bool = False


class Gate(Section):
    beta: NonNegative = 1.0
    lambda_kd: NonNegative = 1.0
    temperature: Positive = 1.0
    energy: Annotated[str, one_of(catalogue.ENERGIES, or_reference=True)] = "kl"
    constant: Share | None = None


class Plus(Section):
    """What fedekd-plus adds. These defaults are all off, which is the paper's method."""

    consensus: bool = False
    solver: Literal["newton", "admm"] = "admm"
    prior: bool = False
    label_weight: Share = 0.0
    equal_steps: bool = False
    server_momentum: Momentum = 0.0
    update_limit: NonNegative = 0.0
    blend: bool = False
    share: bool = True


class Baseline(Section):
    lr: Positive | None = None
    mu: NonNegative = 0.01
    dyn_alpha: Positive = 0.01
    ft_epochs: Annotated[Whole, Field(ge=0)] = 5
    ft_lr: Positive = 1e-3
    fml_private: Share = 0.5
    fml_proxy: Share = 0.5
    type_epsilon: Annotated[Real, Field(gt=0, lt=1)] = 0.1
    type_kappa: Count = 5
    type_lambda: Share = 0.5
    # The catalogue holds their defaults.
    proto_lambda: Annotated[NonNegative | None, IF_SET] = None
    proto_width: Annotated[Annotated[Count, Field(le=MAX_SIDE)] | None, IF_SET] = None
    kd_lambda: Annotated[NonNegative | None, IF_SET] = None


class Personalize(Section):
    """What a site does with a method's final models. The method decides any key that is unset."""

    blend: bool | None = None
    linear: bool | None = None
    boosting: bool = False
    fine_tune_epochs: Annotated[Whole, Field(ge=0)] | None = None
    fine_tune_lr: Positive | None = None
    fall_back: bool | None = None


class Federation(Section):
    fraction: Annotated[Real, Field(gt=0, le=1)] = 1.0
    min_sites: Count | None = None
    aggregation: Literal["mean", "uniform", "median", "trimmed-mean"] = "mean"
    trim: Annotated[Real, Field(ge=0, lt=0.5)] = 0.2
    start_timeout: Positive = 600.0
    round_timeout: Positive = 3600.0


class Privacy(Section):
    #: Unset, the run decides: see `Settings.across_machines`, and `as_rehearsed` for a simulation.
    secure_sum: bool | None = None
    epsilon: Epsilon | None = None
    delta: Delta = 1e-5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.epsilon and self.delta != type(self).model_fields["delta"].default:
            raise ValueError("delta means nothing without epsilon")
        return self


class Runtime(Section):
    engine: Literal["auto", "direct", "ray"] = "auto"
    device: Device = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    threads: Count = 1
    workers: Count | None = None
    sites_per_gpu: Count = 4
    compile: bool = False
    tensorboard: bool = False


class Earlier(Section):
    """The finished run that this one goes on from."""

    #: On the coordinator. A deployed site ignores it.
    dir: Path | None = None
    #: The coordinator fills these in: its name, and by site the last experiment whose proxy learned from that site.
    experiment: ExperimentName | None = None
    sites: dict[SiteName, ExperimentName] = {}


class Stress(Section):
    """Simulated sites that misbehave, or whose data is flawed."""

    shuffled_labels: Names = ()
    noise_proxy: Names = ()
    #: By site: the share of its training and validation labels that are wrong.
    noisy_labels: Annotated[dict[str, Share], IF_SET] = {}
    #: By site: how all its images are altered.
    shifted_images: Annotated[dict[str, Annotated[str, one_of(catalogue.IMAGE_SHIFTS)]], IF_SET] = {}
