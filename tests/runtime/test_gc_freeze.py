import gc
import sys

import pytest

from agentic_rl.runtime.gc_freeze import heavy_imports


def test_the_collector_is_back_after_a_failed_import():
    with pytest.raises(ModuleNotFoundError), heavy_imports():
        import no_such_library  # noqa: F401
    assert gc.isenabled()


@pytest.mark.parametrize(("modules", "freezes"), [(1, 0), (500, 1)])
def test_only_a_large_import_is_frozen(monkeypatch, modules, freezes):
    calls = []
    monkeypatch.setattr(gc, "freeze", lambda: calls.append(gc.isenabled()))
    with heavy_imports():
        for number in range(modules):
            monkeypatch.setitem(sys.modules, f"imported_{number}", sys)
    assert calls == [False] * freezes
