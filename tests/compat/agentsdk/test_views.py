import pytest

from agentic_rl.compat.agentsdk.views import viewed
from agentic_rl.data.store import TaskStore
from agentic_rl.errors import UserError

ROW = {"extra_info": {"question": "q", "index": 3}, "reward_model": {"ground_truth": 7}}


def test_the_two_views():
    assert viewed([{"a": 1, "b": "x"}], "strings", "file")[:] == [{"a": "1", "b": "x"}]
    assert viewed([ROW], "verl", "file")[:] == [ROW | {"question": "q", "ground_truth": 7}]
    with pytest.raises(UserError, match=r"file, row 2 has no reward_model\.ground_truth"):
        viewed([ROW, ROW | {"reward_model": None}], "verl", "file")


def test_a_view_keeps_the_lines():
    (store := TaskStore()).add([(7, ROW)], "file", "line")
    assert viewed(store, "verl", "file").place(0) == "file, line 7"
