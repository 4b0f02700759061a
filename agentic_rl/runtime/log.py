"""The package's logger, which prints each warning once, as `warning: ...`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Printer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.print: Callable[[str], object] = lambda line: print(line, file=sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        self.print(f"{record.levelname.lower()}: {record.getMessage()}")


logger = logging.getLogger("agentic_rl")
logger.setLevel(logging.WARNING)
logger.propagate = False  # a user's agent may set up the root logger in this process
logger.addHandler(_printer := _Printer())


@contextmanager
def printed_by(print_line: Callable[[str], object]) -> Iterator[None]:
    """Inside this, log lines go to `print_line` instead of standard error."""
    before, _printer.print = _printer.print, print_line
    try:
        yield
    finally:
        _printer.print = before
