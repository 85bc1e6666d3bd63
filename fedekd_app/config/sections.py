"""The tables of a settings file. `python docs/settings_page.py` copies each key's comment into the manual."""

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
#: Private models that are no networks: this name, and this start of an encoder's.
BOOSTING, FROZEN = "boosting", "frozen/"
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
    zoo = (*catalogue.IMAGE_MODELS, *catalogue.TABLE_MODELS, BOOSTING)
    if name.startswith(FROZEN):
        return FROZEN + _encoder_name(name.removeprefix(FROZEN))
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

    #: A [benchmark](data.md#benchmarks), which brings its task and suitable models. With no other data, it is `digits`.
    name: Annotated[str, one_of(catalogue.BENCHMARKS)] | None = None
    #: The [data folder](data.md#benchmarks).
    dir: Path | None = None
    #: How many: 6 unless set, and at most 10,000.
    sites: Annotated[Count, Field(le=MAX_SITES)] | None = None
    #: One of the [partitions](studies.md#partitions).
    partition: Annotated[str, one_of(catalogue.PARTITIONS, or_reference=True)] = "label"
    #: The source's column, for `partition = "column"`.
    column: Annotated[str | None, IF_SET] = None
    #: Smaller makes the sites less alike.
    alpha: Positive = 0.5
    #: A cap on the samples dealt out.
    samples: Count | None = None
    #: Per site. After 200 Dirichlet draws, samples are moved from the largest site, and `result.json` says how many.
    min_samples: Annotated[Whole, Field(ge=5)] = 20
    #: Samples a site, beyond the cap, for the backward step.
    unlabelled: Annotated[Whole, Field(ge=0)] = 0
    #: What a site is scored on: `split`, `official`, `shared` or `validation`.
    test: Literal["split", "official", "shared", "validation"] = "split"


class Models(Section):
    #: One name, or a comma list dealt out to the sites.
    private: Annotated[tuple[ModelName, ...], BeforeValidator(_listed), Field(min_length=1)] = ("cnn",)
    #: The architecture that all sites share. Without consensus or ε, a table's or an encoder's is `mlp-small`.
    proxy: ModelName = "cnn-small"
    #: A [frozen pretrained encoder](encoders.md).
    encoder: Annotated[str, AfterValidator(_encoder_name)] | None = None
    #: A local copy of the encoder.
    encoder_weights: Path | None = None
    #: Which features an encoder gives: 3, unless set, for [several depths](encoders.md#depths), and 2 for the last
    #: alone. A run [from release 0.2](../../CHANGELOG.md#models) keeps 1.
    encoder_version: Annotated[Literal[1, 2, 3] | None, IF_SET] = None
    #: Searched for a `module:name` before the installed packages. Unless set, it is the file's folder.
    code_dir: Path | None = None


class Training(Section):
    """How one model is trained."""

    #: Passes over the samples in a round.
    epochs: Count = 2
    #: Samples in a step.
    batch_size: Count = 16
    #: A site with more batches than this in an epoch makes them larger.
    batches: Annotated[Count | None, IF_SET] = None
    #: `adam`, `adamw` or `sgd`.
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    #: The learning rate.
    lr: Positive = 3e-3
    #: SGD's momentum, or Adam's β₁.
    momentum: Momentum = 0.9
    #: The optimiser's weight decay.
    weight_decay: NonNegative = 0.0
    #: Of the rate over the whole run: `cosine` or `constant`.
    schedule: Literal["cosine", "constant"] = "cosine"
    #: A limit on the gradient's norm, or 0 for none.
    clip: NonNegative = 0.0
    #: Move each image at random, by up to this share of its side.
    shift: Annotated[Real, Field(ge=0, le=0.5)] = 0.075
    #: Mirror half the images.
    flip: bool = False


class Gate(Section):
    #: `published` is the paper's gate. `learned`, the default of `fedekd-plus`, scales it and the labels
    #: [as the validation rows say](methods.md#learned-trust).
    trust: Literal["published", "learned"] = "published"
    #: The gate's sharpness.
    beta: NonNegative = 1.0
    #: The weight of distillation.
    lambda_kd: NonNegative = 1.0
    #: The temperature of distillation.
    temperature: Positive = 1.0
    #: `kl`, `entropy`, `margin`, `feature`, `placebo`, or `module:function`.
    energy: Annotated[str, one_of(catalogue.ENERGIES, or_reference=True)] = "kl"
    #: One weight for every sample, in place of the gate.
    constant: Share | None = None


class Plus(Section):
    """What fedekd-plus adds. These defaults are all off, which is the paper's method."""

    #: Fit a linear proxy [by consensus](methods.md#consensus), and not by averaging.
    consensus: bool = False
    #: How consensus is reached: `newton` for a table, unless it is too wide to send its Hessians, and else `admm`.
    solver: Literal["newton", "admm"] = "admm"
    #: End the run once the consensus has converged, and a network's training once the blend has no use for it.
    #: It is on [under consensus](methods.md#stopping-early), so with an encoder too, except with `patience` or ε.
    early_stop: bool = False
    #: A site whose data differ grossly from most sites' [stays out](methods.md#screening). It needs three sites, and
    #: does nothing under ε.
    screen: bool = False
    #: Keep each site's own mix of labels out of the proxy.
    prior: bool = False
    #: The labels' share of the proxy's loss.
    label_weight: Share = 0.0
    #: Every site takes the same number of steps on the proxy.
    equal_steps: bool = False
    #: Correct [the proxy's drift](methods.md#from-scratch), and carry this share of it into the next round. 0 is off.
    drift: Momentum = 0.0
    server_momentum: Momentum = 0.0
    #: A limit on the size of one site's update, or 0 for none.
    update_limit: NonNegative = 0.0
    blend: bool = False
    #: False is the control in which the sites share nothing.
    share: bool = True


class Personalize(Section):
    """What a site does with a method's final models. The method decides any key that is unset."""

    #: Blend the site's models. Unless set, only `fedekd-plus` does.
    blend: bool | None = None
    #: Add the site's own linear model, on a table or with an encoder. Unless set, only `fedekd-plus` does, under
    #: consensus or ε.
    linear: bool | None = None
    #: Add the site's own boosted trees to the blend.
    boosting: bool = False
    #: At most. Unless set it is 0, or 5 under `fedavg-ft`.
    fine_tune_epochs: Annotated[Whole, Field(ge=0)] | None = None
    #: The rate of fine-tuning, 0.001 unless set.
    fine_tune_lr: Positive | None = None
    #: Keep the alone arm's model where validation data favours it. It is off unless set.
    fall_back: bool | None = None


class Federation(Section):
    #: The share of the sites that train in a round.
    fraction: Annotated[Real, Field(gt=0, le=1)] = 1.0
    #: Unset, every site must start and finish, and a round needs two replies, or three in a secure sum. Set, that many
    #: suffice for all three.
    min_sites: Count | None = None
    #: `mean` by training samples, `uniform`, `median` or `trimmed-mean`.
    aggregation: Literal["mean", "uniform", "median", "trimmed-mean"] = "mean"
    #: The share that `trimmed-mean` drops at each end.
    trim: Annotated[Real, Field(ge=0, lt=0.5)] = 0.2
    #: Seconds to wait for sites to join.
    start_timeout: Positive = 600.0
    #: Seconds to wait for a round's replies.
    round_timeout: Positive = 3600.0


class Privacy(Section):
    #: Unless set, it is on with three sites or more. Across machines, a plan that needs each update is refused until
    #: this is `false`. A simulation has it where the sites have their own files and the plan allows it.
    secure_sum: bool | None = None
    #: Differential privacy for each patient, over all that one site sends in the run. From 0.01 to 100.
    epsilon: Epsilon | None = None
    #: The δ of that guarantee, from 1e-12 to 0.01.
    delta: Delta = 1e-5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.epsilon and self.delta != type(self).model_fields["delta"].default:
            raise ValueError("delta means nothing without epsilon")
        return self


class Runtime(Section):
    #: Where a simulation's sites run: `direct` in this process or its forks, or on `ray`. See
    #: [Speed](speed.md#the-engine).
    engine: Literal["auto", "direct", "ray"] = "auto"
    #: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU for images, and the CPU for a table. Asking for one that
    #: cannot be used is an error, and `auto` then warns.
    device: Device = "auto"
    #: `auto` is `bfloat16` for images where the hardware has it, else `float32`. A resume keeps what it came to. Test
    #: scores and predictions are always float32, apart from an encoder's cached features. Forcing `bfloat16` on other
    #: hardware is slow, and warns.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    #: Threads a site.
    threads: Count = 1
    #: Simulated sites, or cells of a study, at once. Unless set, one a core.
    workers: Count | None = None
    #: Simulated sites that share a GPU.
    sites_per_gpu: Count = 4
    #: `torch.compile`: see [Speed](speed.md).
    compile: bool = False
    #: Log each round under `tensorboard/`.
    tensorboard: bool = False


class Earlier(Section):
    """The finished run that this one goes on from."""

    #: That run's folder on the coordinator, which `fedekd run --from` sets. A deployed site ignores it.
    dir: Path | None = None
    #: That run's name, which the coordinator fills in.
    experiment: ExperimentName | None = None
    #: By site, the last experiment whose proxy learned from it. The coordinator fills this in too.
    sites: dict[SiteName, ExperimentName] = {}


class Stress(Section):
    """Simulated sites that misbehave, or whose data is flawed."""

    #: Sites that train on shuffled labels. The summary leaves them out.
    shuffled_labels: Names = ()
    #: Sites that send noise. The summary leaves them out.
    noise_proxy: Names = ()
    #: `{ site = share }` of its training and validation labels become another class, or, for other tasks, another
    #: sample's target. Its test labels stay true.
    noisy_labels: Annotated[dict[str, Share], IF_SET] = {}
    #: `{ site = shift }` alters all its images, test ones too: `invert`, `fade` to half the contrast, `blur` by 5% of
    #: the side, `rotate` by 30°, or `noise` of 50 grey levels.
    shifted_images: Annotated[dict[str, Annotated[str, one_of(catalogue.IMAGE_SHIFTS)]], IF_SET] = {}

    @property
    def misbehaving(self) -> set[str]:
        return {*self.shuffled_labels, *self.noise_proxy}
