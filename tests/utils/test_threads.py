import threading
from contextlib import closing

import pytest

from avvp_zoo.utils.threads import consume_in_background, produce_in_background


def yield_then_raise(count, error):
    yield from range(count)
    raise error


def test_produce_in_background_yields_items_before_error():
    items = produce_in_background(yield_then_raise(2, ValueError("bad item")), 4)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(ValueError, match="bad item"):
        next(items)


def test_produce_in_background_closes_producer_on_early_exit():
    producer = (index for index in range(1000))
    thread_count = threading.active_count()
    with closing(produce_in_background(producer, 4)) as items:
        assert next(items) == 0
    assert list(producer) == []
    assert threading.active_count() == thread_count


def test_consume_in_background_skips_pending_items_after_error():
    consumed = []
    all_submitted = threading.Event()

    def produce_items():
        yield from range(5)
        all_submitted.set()

    def consume_item(index):
        assert all_submitted.wait(10)
        consumed.append(index)
        if index == 1:
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        consume_in_background(produce_items(), consume_item, 8)
    assert consumed == [0, 1]


def test_consume_in_background_finishes_pending_items_on_interrupt():
    consumed = []
    with pytest.raises(KeyboardInterrupt):
        consume_in_background(yield_then_raise(5, KeyboardInterrupt()), consumed.append, 8)
    assert consumed == [0, 1, 2, 3, 4]


def test_consume_in_background_bounds_pending_items():
    consumed = []

    def produce_items():
        for index in range(50):
            assert index - len(consumed) <= 2
            yield index

    consume_in_background(produce_items(), consumed.append, 2)
    assert consumed == list(range(50))
