"""The order and the statistic of a race, on scripted stopwatches."""

from contextlib import contextmanager

from slidewin._bench import timing
from slidewin._bench.timing import Contender, duel, race

ONE_SAMPLE = 1e-12  # a turn this short holds one call


def scripted(name, times, log, team=None):
    times = iter(times)

    def stopwatch():
        log.append(name)
        return next(times)

    return Contender(name, call=None, team=team, stopwatch=stopwatch)


def test_rounds_alternate_and_the_best_turn_counts():
    log = []
    assert race([scripted("a", [0.5, 0.4], log), scripted("b", [0.1, 0.9], log)], ONE_SAMPLE, 2) == {"a": 0.4, "b": 0.1}
    assert log == list("abba")


def test_a_duel_compares_within_rounds():
    log = []
    assert duel([scripted("a", [2, 8, 4], log), scripted("b", [1, 4, 9], log)], ONE_SAMPLE, 3) == {"a": 4, "b": 2}
    assert log == list("abbaab")


def test_a_very_slow_contender_and_a_hopeless_variant_run_once():
    log = []
    contenders = [scripted("slow", [3], log), scripted("peer", [0.9], log), scripted("peer", [0.1, 0.2], log)]
    assert race(contenders, ONE_SAMPLE, 2) == {"slow": 3, "peer": 0.1}
    assert len(log) == 4


def test_threads_get_to_sleep_when_the_team_changes(monkeypatch):
    log = []
    monkeypatch.setattr(timing, "let_threads_sleep", lambda: log.append("."))
    race([scripted(name, [1, 1], log, team) for name, team in zip("abc", "xxy", strict=True)], ONE_SAMPLE, 2)
    assert "".join(log) == ".ab.cc.ba"


def test_a_setting_covers_only_its_own_turns():
    log = []

    @contextmanager
    def setting():
        log.append("(")
        yield
        log.append(")")

    on = scripted("a", [1, 1], log)
    on.setting = setting
    race([on, scripted("b", [1, 1], log)], ONE_SAMPLE, 2)
    assert "".join(log) == "(a)bb(a)"
