"""Which columns a site has, and which of them go into the federation's sums."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

from fedekd_app.config.sections import FEWEST_IN_A_SUM


@dataclass(frozen=True)
class Holdings:
    """Empty where the inputs are no table's. Then they are all held, and all the federation's."""

    #: The column that each input of an encoded row comes from.
    inputs: tuple[str, ...] = ()
    #: The site's `own-columns`. The other inputs, in their order, are the federation's.
    own: frozenset[str] = frozenset()
    #: Those that it declares in `lacks`, and those that are blank in all its training rows.
    lacks: frozenset[str] = frozenset()
    #: Under a secure sum: what each of the plan's sites lacks, this one included.
    peers: tuple[frozenset[str], ...] = ()
    #: How many of those stay out, unnamed. Any of a column's holders may be among them.
    hidden: int = 0

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Numbers first, as in the site's task."""
        return tuple(dict.fromkeys(self.inputs))

    @cached_property
    def summed(self) -> frozenset[str]:
        """The columns that this site adds to sums."""
        return frozenset(name for name in self.columns if name not in self.own | self.lacks and self.summable(name))

    @property
    def home(self) -> frozenset[str]:
        """The columns that it has and keeps to itself: its own, and the federation's that too few sites hold."""
        return frozenset(self.columns) - self.summed - self.lacks

    def summable(self, *columns: str) -> bool:
        """Whether enough sites hold all of these to hide each one's part of a sum."""
        holders = sum(lacks.isdisjoint(columns) for lacks in self.peers)
        return not self.peers or holders >= FEWEST_IN_A_SUM + self.hidden

    def places(self, columns: Collection[str]) -> list[int]:
        """Of these columns' inputs: a number and its missing flag, or each category and then the blank."""
        return [place for place, name in enumerate(self.inputs) if name in columns]

    @property
    def federation_places(self) -> list[int]:
        return self.places(set(self.columns) - self.own)

    def shared(self) -> "Holdings":
        """In the federation's layout, where the site lacks whatever it keeps at home."""
        inputs = tuple(name for name in self.inputs if name not in self.own)
        return Holdings(inputs, lacks=frozenset(inputs) - self.summed, peers=self.peers, hidden=self.hidden)

    def alone(self) -> "Holdings":
        """In a federation of this one site, whose columns are all the federation's."""
        return Holdings(self.inputs, lacks=self.lacks)


def exposed_sites(peers: Mapping[str, frozenset[str]], cohort: Collection[str], hidden: int = 0) -> dict[str, str]:
    """The sites whose part a sum over only this cohort would not hide, each with a column, or a pair, that shows it.

    `peers` are what each of the plan's sites lacks. A pair counts since a Hessian sums over the sites that hold both.
    """
    lacked = sorted(frozenset[str]().union(*peers.values()))
    holders = {frozenset(site for site in peers if name not in peers[site]): name for name in lacked}
    exposed: dict[str, str] = {}
    for first, second in combinations_with_replacement(holders, 2):
        present = (both := first & second).intersection(cohort)
        if len(present) < FEWEST_IN_A_SUM + hidden <= len(both):
            names = " and ".join(map(repr, dict.fromkeys([holders[first], holders[second]])))
            exposed = dict.fromkeys(sorted(present), names) | exposed
    return exposed
