"""Work on other threads gives what it would on one, and leaves none running."""

import threading

import pytest

from edgevid.runtime.threads import ahead, side_by_side, usable_cores


@pytest.mark.parametrize(("quota", "cores"), [("max", 8), (250000, 3), (10000, 1), (10**7, 8)])
def test_a_containers_quota_bounds_the_cores(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr("edgevid.runtime.threads._QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert usable_cores() == cores


def test_items_are_worked_on_at_once_and_come_back_in_order():
    meeting = threading.Barrier(3, timeout=30)
    assert side_by_side(lambda x: meeting.wait() * 0 + x * x, range(6), 3) == [0, 1, 4, 9, 16, 25]


def test_an_error_is_raised_once_the_other_items_are_done():
    done, before = [], threading.active_count()
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda x: done.append(1 / x), [0, 1, 2], 2)
    assert sorted(done) == [0.5, 1]
    assert threading.active_count() == before


def counting(made):
    try:
        for index in range(10):
            made.append(index)
            yield index
        raise KeyError
    finally:
        made.append("closed")


def test_a_generator_ahead_gives_its_items_and_then_its_error():
    seen = []
    with pytest.raises(KeyError):
        seen.extend(ahead(counting([]), "test"))
    assert seen == list(range(10))


def test_a_generator_stays_close_ahead_and_is_closed_with_its_reader():
    made, before = [], threading.active_count()
    items = ahead(counting(made), "test")
    assert [next(items), next(items)] == [0, 1]
    items.close()
    assert made == [0, 1, 2, "closed"]
    assert threading.active_count() == before
