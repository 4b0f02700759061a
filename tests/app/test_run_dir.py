import pytest

from agentic_rl.app.run_dir import locked
from agentic_rl.app.outcome import before_and_after
from agentic_rl.errors import UserError
from agentic_rl.runtime.files import write_json, write_lines
from agentic_rl.runtime.run_record import RunRecord
from tests.support.jobs import load_config, write_job

def test_one_process_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="another process"), locked(tmp_path):
        pass
