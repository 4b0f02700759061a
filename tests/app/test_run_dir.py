import pytest

from agentic_rl.app.run_dir import locked
from agentic_rl.errors import UserError


def test_one_process_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="another process"), locked(tmp_path):
        pass
