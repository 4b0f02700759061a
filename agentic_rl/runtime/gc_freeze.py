"""Making many objects faster, as an import does, with the garbage collector off."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def gc_paused() -> Iterator[None]:
    """For code that makes many objects and no garbage, which would set off searches in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Turns the garbage collector off for the imports inside, and then freezes what they made.

    Modules never become garbage, yet searching them takes a fifth of an import's time. Frozen,
    they are also left out of later searches, which would stall a step.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # A process that has them already may have real garbage, which freezing would keep.
        if len(sys.modules) - modules > _MANY_MODULES:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaked
        if was_enabled:
            gc.enable()
