"""The fields of what is stored as JSON. `docs/reference/files.md` says what they mean.

A record is partial where an earlier release, or another kind of task, leaves some of its fields out.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

from pydantic import JsonValue

#: Settings as a file has them, which `config` checks.
Tree = dict[str, Any]
#: By name, such as "val-score".
Figures = dict[str, float]
Ends = Sequence[float]


def figure(record: Mapping[str, object], key: str) -> float | None:
    """A number whose name is known only at run time, such as that of the task's metric."""
    return cast("float | None", record.get(key))


# A site's ledger


class Occasion(TypedDict, total=False):
    experiment: str
    #: Its hash.
    plan: str
    approved_by: str
    #: Of an app that was refused: its hash, and the first file that is not the installed release's.
    submitted_code: dict[str, str]


class Entry(Occasion, total=False):
    format_version: int
    time: str
    #: The kind of message, or what a person or the site did.
    type: str
    round: int
    #: Who approved a plan, or withdrew it.
    by: str
    terms: Mapping[str, JsonValue]
    #: At a start.
    release: str
    policy: Mapping[str, JsonValue]
    received: dict[str, int | str]
    #: Of what was sent.
    fields: list[str]
    bytes: int
    sha256: str
    values: Mapping[str, object]
    refusal: str
    #: The budget so far in μ², and the round that was last paid for.
    spent: float
    paid_for: str
    hash: str


# The notes beside a site's tensors


class SplitNote(TypedDict, total=False):
    #: Of its decoded images.
    file: str | None
    ids: list[str]
    groups: Mapping[str, list[str]]
    patient_ids: list[str] | None


class SnapshotNote(TypedDict, total=False):
    """The fields of `SiteData`."""

    splits: dict[str, SplitNote]
    scaling: Mapping[str, tuple[float, float]]
    checksum: str
    moved: int
    reader_version: int
    encoder: str
    unused: Sequence[str]
    own: list[tuple[str, Sequence[str] | None]]


class StateNote(TypedDict):
    """Beside these, it has the fields of `SiteState`."""

    round: int
    #: The settings that decide the result, by dotted key.
    stamp: Tree


# A run's rounds.jsonl and result.json


class RoundRow(TypedDict):
    round: int
    seconds: float
    bytes_up: int
    bytes_down: int
    finished_at: NotRequired[float]
    sites: dict[str, Figures]
    #: By site: why.
    left_out: dict[str, str]
    lost: NotRequired[bool]


class RunRecord(TypedDict):
    format_version: int
    status: str
    error: str | None
    experiment: str
    config: Tree
    versions: dict[str, str]
    metric: str
    absent: list[str]
    stayed_out: NotRequired[int]
    #: Each site's `SiteResult`, and the `Summary`. `run_result.typed` reads them.
    sites: dict[str, dict[str, object]]
    summary: dict[str, object]
    rounds: list[RoundRow]
    timing: NotRequired[Figures]


# How a model does on test samples


class Diagnostics(TypedDict, total=False):
    """One class against the rest. A figure that is None has its reason in `undefined`."""

    support: int | None
    sensitivity: float | None
    specificity: float | None
    ppv: float | None
    npv: float | None
    auroc: float | None
    intervals: dict[str, Ends]
    undefined: dict[str, str]
    #: How many samples each rate is a share of.
    counts: dict[str, int]
    # The rest is on a model's card.
    mean_probability: float | None
    prevalence: float | None
    roughly: dict[str, str]


class Scores(TypedDict, total=False):
    """One predictor's. Beside these, each of the task's metrics is a `figure` under its key."""

    undefined: dict[str, str]
    classes_averaged: list[str]
    per_class: dict[str, Diagnostics]


class Change(TypedDict, total=False):
    delta: float | None
    delta_interval: tuple[float, float] | None
    verdict: str | None
    negligible: bool


class GroupRecord(Change, total=False):
    samples: int
    patients: int
    score: float | None
    local_score: float | None
    #: By arm, for the one class that is sought.
    sought: dict[str, Diagnostics]


class Cut(TypedDict):
    log_odds: float
    probability: float


class PointRecord(TypedDict):
    goal: Tree | None
    thresholds: dict[str, Cut]
    chosen_on: str
    cautions: list[str]


class Curves(TypedDict):
    roc: list[list[float]]
    calibration: list[list[float]]


class HorizonRecord(TypedDict):
    """Beside these, each arm has its figures under its name."""

    horizon: float
    undefined: str | None


class RiskGroup(TypedDict):
    patients: int
    times: list[float]
    followed: list[int]
    observed: list[float]
    expected: list[float | None]


class Findings(TypedDict, total=False):
    """A kind of task from another package may add fields of its own."""

    kind: str
    operating_point: PointRecord | None
    sought: list[str]
    #: By arm.
    scores: dict[str, Scores]
    #: By column and level.
    groups: dict[str, dict[str, GroupRecord]]
    since_previous: Change
    # For classes: by arm, and by class and arm.
    calibration: dict[str, dict[str, float | None]]
    curves: dict[str, dict[str, Curves]]
    confusion: list[list[int]]
    local_confusion: list[list[int]]
    # For regression
    residuals: list[list[float]]
    # For survival
    time: str | None
    events: int
    horizons: list[HorizonRecord]
    risk_groups: dict[str, RiskGroup]


class Disagreement(TypedDict):
    id: str
    label: object
    own: object
    federation: object
    png: str | None
    own_chance: NotRequired[float]
    federation_chance: NotRequired[float]


class Assessment(Findings, total=False):
    """A site's verdict.json, or the result.json of `fedekd evaluate`."""

    format_version: int
    site: str
    method: str
    metric: str
    classes: Sequence[str]
    sizes: dict[str, int]
    weighted: bool
    # A site's
    release: str
    folds: int
    privacy: Tree
    stayed_out: Sequence[str]
    metrics: Figures
    history: list[Figures]
    disagreements: list[Disagreement]
    column_curves: dict[str, list[list[float]]]
    validation_scores: list[float | None]
    # An evaluation's
    status: str
    evaluated: str
    fedekd: str
    score: float | None
    score_at_its_site: float | None
    n_test: int
    n_outside: int
    warnings: list[str]


# A model's model.json


class PublicGroup(TypedDict):
    samples: int
    score: float | None
    auroc: float | None
    harmed: NotRequired[bool]


class CodeEntry(TypedDict, total=False):
    #: Versions 1 and 2 say where its code was.
    found_in: object


class EncoderEntry(CodeEntry):
    name: str
    fingerprint: str
    features: int


class MemberEntry(CodeEntry, total=False):
    """Beside these, it has the keys of its kind of Predictor."""

    role: str
    weight: float
    kind: str
    summary: str
    architecture: str | None
    offset: list[float] | None


class ModelRecord(TypedDict, total=False):
    format_version: int
    fedekd: str
    site: str
    method: str
    task: Tree
    scaling: Mapping[str, tuple[float, float]]
    unused: list[str]
    reading: Tree
    reader_version: int
    encoder: EncoderEntry | None
    members: list[MemberEntry]
    adjustment: list[float | None]
    #: The fields of `Ranges`.
    ranges: Tree | None
    operating_point: PointRecord | None
    scores: dict[str, Scores]
    groups: dict[str, dict[str, PublicGroup]]
    #: The `verdict`, `negligible`, `groups_harmed` and `stayed_out` of the site's `SiteResult`.
    joining: dict[str, object]
