"""Keeping a library's C++ off the console."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def connecting_quietly() -> Iterator[None]:
    """In torch 2.10, gloo prints a line to standard output for every group that it joins."""
    sys.stdout.flush()
    console, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(console, 1)
        os.close(console)
        os.close(nowhere)
