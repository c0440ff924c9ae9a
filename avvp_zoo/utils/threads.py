"""Overlapping the stages of a pipeline on background threads, with a bounded number of items in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

_EXHAUSTED: Any = object()


def produce_in_background[Item](items: Generator[Item], prefetch_count: int) -> Generator[Item]:
    """Yield `items`, which a background thread produces at most `prefetch_count` in advance."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        try:
            futures = deque(executor.submit(next, items, _EXHAUSTED) for _ in range(prefetch_count))
            while (item := futures.popleft().result()) is not _EXHAUSTED:
                futures.append(executor.submit(next, items, _EXHAUSTED))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def consume_in_background[Item](
    items: Iterable[Item], consume: Callable[[Item], None], max_pending: int
) -> None:
    """Call `consume` on `items` in a background thread, at most `max_pending` items behind the iteration.

    The first error of `consume` stops both. If `items` raises, as on Ctrl-C, pending items are consumed.
    """

    def consume_after(previous: Future[None] | None, item: Item) -> None:
        if previous is not None:
            previous.result()
        consume(item)

    futures = deque[Future[None]]()
    with ThreadPoolExecutor(1) as executor:
        for item in items:
            futures.append(executor.submit(consume_after, futures[-1] if futures else None, item))
            while futures and (futures[0].done() or len(futures) > max_pending):
                futures.popleft().result()
    for future in futures:
        future.result()
