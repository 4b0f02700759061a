import pytest

from agentic_rl.app.outcome import before_and_after
from agentic_rl.runtime.files import write_json, write_lines
from agentic_rl.runtime.run_record import RunRecord
from tests.support.jobs import load_config, write_job

OTHER_WAY = "Scores before step {} were measured in another way; run.json says how\n"


@pytest.mark.parametrize(
    ("steps", "rescored", "expected"),
    [
        ([0, 2, 4], [], "0.000 before, 0.400 after\n"),
        ([0, 2, 4], [1], "0.200 at step 2, 0.400 at step 4\n" + OTHER_WAY.format(1)),
        ([0, 2, 4], [1, 3], "0.400 at step 4\n" + OTHER_WAY.format(3)),
        ([2, 4], [], "0.200 at step 2, 0.400 at step 4\n"),  # the first row is damaged
    ],
)
def test_the_closing_lines_compare_only_like_with_like(tmp_path, steps, rescored, expected):
    config = load_config(write_job(tmp_path, "owner/name"), [])
    write_lines(tmp_path / "run/metrics.jsonl", [{"step": n, "eval/reward": n / 10} for n in steps])
    record = RunRecord(rescored_from={"eval/reward": rescored})
    write_json(tmp_path / "run/run.json", record.model_dump())
    assert before_and_after(config) == f"Held-out reward: {expected}"
