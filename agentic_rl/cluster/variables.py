"""Variables for the processes that this one starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
