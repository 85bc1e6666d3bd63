"""What a command asks of the server. It travels as JSON in Flower's run config."""

from dataclasses import dataclass, field

from fedekd_app.storage.records import Tree


@dataclass(frozen=True)
class Job:
    #: The run's folder or the study's. Empty, the server makes a new one.
    out: str = ""
    study: bool = False
    #: Empty, a resume takes the stored settings with `overrides`.
    settings: Tree = field(default_factory=dict)
    overrides: Tree = field(default_factory=dict)
    resume: bool = False
    rewind: bool = False
    overwrite: bool = False
    # The rest is for a simulation.
    engine: str = "ray"
    nodes: int = 0
    workers: int | None = None
    #: On the direct engine, how many processes share the sites.
    forks: int = 1
    cache: str = ""
