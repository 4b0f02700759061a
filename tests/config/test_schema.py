import runpy

import pytest

from agentic_rl.config.schema import defaults
from tests.support.jobs import REPOSITORY, load_config, write_job

SCRIPT = runpy.run_path(str(REPOSITORY / "script/generate_configuration.py"))
PAGE = SCRIPT["PAGE"].read_text()


def test_the_configuration_page_is_current():
    assert SCRIPT["generate"](PAGE) == PAGE, "run script/generate_configuration.py"


def test_it_gives_every_key_a_meaning():
    rows = SCRIPT["ROW"].findall(PAGE)
    assert sorted(f"{section}.{key}" for section, key, meaning in rows if meaning) == sorted(
        defaults()
    )


@pytest.mark.parametrize("lost", ["| `run.seed`", "| `security."])
def test_a_new_key_or_section_gets_a_row(lost):
    page = "".join(line for line in PAGE.splitlines(True) if not line.startswith(lost))
    assert lost in SCRIPT["generate"](page)


@pytest.mark.parametrize(
    ("given", "context", "limit"),
    [("auto", 2048, 1024), ("auto", 262144, 32768), (9000, 2048, 9000)],
)
def test_the_default_reply_limit_leaves_room_for_a_thought(tmp_path, given, context, limit):
    config = load_config(write_job(tmp_path, tmp_path, rollout={"max_new_tokens": given}), [])
    assert config.with_reply_limit(context).rollout.max_new_tokens == limit
    assert defaults()["rollout.max_new_tokens"] == "auto"


@pytest.mark.parametrize(("samples", "temperature"), [(1, 0), (8, 0.7)])
def test_several_held_out_samples_are_not_all_greedy(tmp_path, samples, temperature):
    config = load_config(write_job(tmp_path, tmp_path, rollout={"eval_samples": samples}), [])
    assert config.rollout.eval_sampling.temperature == temperature
