"""What the user asks for, and the jobs that a suite makes of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slidewin._bench.case import Case
from slidewin._bench.peers import PEERS, installed
from slidewin._bench.results import ResultRow
from slidewin._bench.timing import Contender, Times, race


@dataclass(frozen=True)
class Request:
    """A request holds the options of `slidewin bench`. An empty field leaves the matter to the suite."""

    suite: str
    device: str
    """Operands are "numpy" arrays, or tensors on "cpu" or "cuda"."""
    threads: int
    own: Case | None = None
    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    directions: Sequence[str] = ()
    peers: Sequence[str] = ()
    seconds: float = 0
    seed: int = 0
    models: Sequence[str] = ()
    batches: Sequence[int] = ()
    shapes: Sequence[str] = ()
    """The inputs of the models that are ONNX files have these sizes."""
    compiled: bool = False
    against: str = ""
    """If another version of slidewin is named here, only our own contenders are needed."""
    simulated: Sequence[int] = ()
    """The scaling suite simulates these numbers of threads."""
    usual_seconds: float = 0
    usual_peers: Sequence[str] = ()
    usual_directions: Sequence[str] = ()
    """The suite fills in the usual seconds, peers and passes."""

    def peers_for(self, direction: str) -> list[str]:
        named = [name for name in self.peers if name in PEERS]
        if missing := [name for name in named if not installed(name)]:
            raise ValueError(f"the peer {missing[0]} needs {' and '.join(PEERS[missing[0]].needs)} to be installed")
        if self.peers or self.against:
            wanted = list(PEERS) if "all" in self.peers else named
        elif self.device == "cuda":
            wanted = ["torch", "compile"]
        else:
            wanted = list(self.usual_peers) if direction == "forward" else ["torch"]
        usable = [name for name in wanted if self.device != "numpy" or PEERS[name].reuses_buffers]
        return [name for name in dict.fromkeys(usable) if installed(name)]


class Job(NamedTuple):
    """A job is what is timed together: one case, in one or more dtypes."""

    label: str
    rows: list[ResultRow]
    """The rows are blank. The runner fills in copies."""
    contenders: Callable[[ResultRow], Iterable[Contender] | None]
    """This checks our result for a row, and gives what is to be timed, already run once. It raises if we are wrong.

    What cannot be repeated, such as a first call, has no contenders: the function measures it and fills in the row.
    """
    measure: Callable[[Sequence[Contender], float], Times] = race
