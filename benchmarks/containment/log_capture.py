"""Keeps the misbehaviour that a scenario provokes out of its table."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class _ExceptionCounter(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[type[BaseException] | None] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self.counts[record.exc_info[0] if record.exc_info else None] += 1


@contextmanager
def capture_log() -> Iterator[Counter[type[BaseException] | None]]:
    """Count agentlab's log records by their exception's type, and keep none of them."""
    logger, handler = logging.getLogger("agentlab"), _ExceptionCounter()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield handler.counts
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
