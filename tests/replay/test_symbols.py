"""A path gives what its planner does, or else ends at a guard. Here the planners are random arithmetic."""

import math
import operator
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import geometry
from geometry import between, pick
from slidewin._core import Axis, ceil_div, gcd, maximum, minimum, opaque, pinned, round_up, select
from slidewin._core.recording import replay
from slidewin._core.recording.paths import record
from slidewin._core.recording.replay import Pattern
from slidewin._core.recording.separate import separate

COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
STEPS = [
    operator.add,
    operator.sub,
    minimum,
    maximum,
    gcd,
    lambda a, b: a * b % 1009,
    lambda a, b: minimum(a, 40) * minimum(abs(b), 40),
    lambda a, b: a // maximum(1, b),
    lambda a, b: a // b if b else -a,
    lambda a, b: a % b if b else abs(a),
    lambda a, b: ceil_div(a, maximum(1, b)),
    lambda a, b: round_up(a, 16),
    lambda a, b: (a * 6 + 5) // 3 - 2 * a,
    lambda a, b: (a * -4 + 3) % 2 + (7 - a) // -1,
    lambda a, b: math.trunc(maximum(1, a / 3) * 3 // 2) + round(minimum(b / 7, 2)),
    lambda a, b: math.trunc(select(a > b, 1, 0.3) * 10 * 3 // 3),
    lambda a, b: select((a > 3) & (b < 9) | False, a | 1, b & 6),
    lambda a, b: math.trunc(round(a / 8, 2) * 100) + (b % 5) ** 2,
    lambda a, b: int(isinstance(minimum(4, a / 8), int)),
    lambda a, b: a if isinstance(b, int) else 0,
    *[lambda a, b, compare=compare: select(compare(a, b), a - 1, b + 1) for compare in COMPARISONS],
    *[lambda a, b, compare=compare: a + 1 if compare(a, b) else b for compare in COMPARISONS],
]


@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_random_arithmetic(seed):
    rng, served = geometry.generator("symbols", seed), 0
    for _ in range(150):
        constants = [between(rng, -3, 9) for _ in range(3)]
        steps = [(pick(rng, STEPS), *rng.integers(6 + count, size=2)) for count in range(between(rng, 3, 14))]

        def plan(*sizes, constants=constants, steps=steps):
            values = [*sizes, *constants]
            for step, first, second in steps:
                values.append(step(values[first], values[second]))
            return values

        def sizes():
            return [pick(rng, (between(rng, -2, 4), between(rng, 2, 12), between(rng, 2, 99))) for _ in range(3)]

        example = sizes()
        path = record(plan, example)
        assert path.run(*example) == (None, plan(*example))
        for others in [sizes() for _ in range(40)]:
            way_out, values = path.run(*others)
            assert way_out is not None or values == plan(*others)
            served += way_out is None
    assert served > 1000


@pytest.mark.parametrize(
    "escape",
    [
        *(int, float, repr, hash, math.sqrt, pinned, "{:03}".format),
        lambda n: list(range(n)),
        lambda n: "abcdefghij"[n],
        lambda n: n.bit_length(),
        lambda n: np.array([n], np.int64).tolist(),
        lambda n: {5: "five"}.get(n),
    ],
)
def test_a_size_that_escapes_is_pinned(escape):
    path = record(escape, [5])
    assert path.run(5) == (None, escape(5))
    assert path.run(8)[0] is not None


@dataclass(frozen=True)
class Holder:
    axis: Axis
    parts: dict


def test_containers_are_rebuilt():
    def plan(size):
        return Holder(Axis(size, size // 2), {"list": [size + 1, (size, None)], "constant": ()})

    assert record(plan, [5]).run(12) == (None, plan(12))


@pytest.mark.parametrize("other", [None, (1,), (1, None), (1, 2.0), (1, (2,)), 7, Axis(1, 2)])
def test_the_structure_of_an_opaque_result_is_guarded(other):
    def plan(size):
        found = opaque(lambda size: (size, 2) if size < 9 else other)(size)
        return repr(type(found)), isinstance(found, tuple) and [isinstance(each, int) for each in found]

    path = record(plan, [5])
    assert path.run(6) == (None, plan(6))
    assert path.run(10)[0] is not None


def test_a_symbol_that_is_hidden_in_an_object_leaves_no_path(replays):
    class Box:
        def __init__(self, size):
            self.size = size

    pattern, size_of = Pattern(), opaque(lambda box, size: box.size + size)
    for size in range(2, 9):
        assert pattern.planned(lambda sizes: size_of(Box(sizes[0]), sizes[0]), [size]) == 2 * size
    assert replays["dropped"] and not replays["kept"]


def test_an_error_is_the_planners_own(replays):
    def plan(sizes):
        if sizes[0] > 20:
            raise ValueError(f"{sizes[0]} is too large")
        return 100 // sizes[0]

    pattern = Pattern()
    assert [pattern.planned(plan, [size]) for size in range(2, 9)] == [100 // size for size in range(2, 9)]
    with pytest.raises(ValueError, match="21 is too large"):
        pattern.planned(plan, [21])
    assert replays["replayed"] == 5


def test_a_size_that_was_fixed_may_start_to_vary(replays):
    pattern = Pattern()
    for sizes in [(n, 3) for n in range(2, 8)] + [(n, n + 1) for n in range(4, 9)]:
        assert pattern.planned(math.prod, sizes) == math.prod(sizes)
    assert replays["kept"] == 2


def test_separate_functions_choose_their_paths_alone(replays):
    layer = separate(lambda zero, size, limit: (math.copysign(1, zero) * size, 1) if size > limit else (zero, 2))

    def plan(sizes):
        return [layer(zero, sizes[0], limit) for limit in range(10, 90, 10) for zero in (0.0, -0.0)]

    pattern = Pattern()
    for size in range(2, 99):
        assert repr(pattern.planned(plan, [size])) == repr(plan([size]))
    assert not next(iter(pattern._paths.branches.values())).branches


@pytest.mark.parametrize(("plan", "most"), [(str, 2), (lambda size: [bool(size & 1 << bit) for bit in range(12)], 25)])
def test_a_pattern_whose_paths_never_serve_stops_recording(monkeypatch, plan, most):
    recordings, pattern = [], Pattern()
    monkeypatch.setattr(replay, "record", lambda *arguments: recordings.append(1) or record(*arguments))
    for size in range(1000):
        assert pattern.planned(lambda sizes: plan(sizes[0]), [size]) == plan(size)
    assert 0 < len(recordings) <= most


def test_memory_is_bounded(monkeypatch, replays):
    monkeypatch.setattr(replay, "MOST_BYTES", 50_000)
    for number in range(600):
        for size in range(2, 5):
            assert replay.pattern_of(number).planned(lambda sizes: sizes[0] + 1, [size]) == size + 1
        assert len(replay._patterns) <= 25


def test_weights_in_keys_are_counted_and_cost_no_other_its_paths(monkeypatch, replays):
    monkeypatch.setattr(replay, "MOST_BYTES", 1 << 20)
    for size in range(2, 5):
        replay.pattern_of("useful").planned(lambda sizes: sizes[0] + 1, [size])
    for number in range(100):
        replay.pattern_of(("filter", (bytes([number]) * 100_000,)))
        assert len(replay._patterns) <= 12
    assert replay.pattern_of("useful").has_paths


def test_threads_share_a_pattern(replays):
    def plan(sizes):
        return [sizes[0] * 2 if sizes[0] % 3 else gcd(*sizes), pinned(sizes[1] % 5), sizes[2]]

    def work(seed):
        rng = geometry.generator("threads", seed)
        for turn in range(1500):
            sizes = [between(rng, 0, 99), between(rng, 0, 99), 7 if turn < 500 else between(rng, 0, 99)]
            right.append(pattern.planned(plan, sizes) == plan(sizes))

    pattern, right = Pattern(), []
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 6000
