import json
import shutil
import subprocess
import sys

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import write_job
from tests.support.tiny import CHATML


@pytest.fixture
def check(tiny, tmp_path, capsys):
    job = write_job(tmp_path, shutil.copytree(tiny(), tmp_path / "model"))

    def check(*overrides, status=0):
        assert main(["check", "--config-path", str(job), *overrides]) == status
        return capsys.readouterr()

    return check


def add_rows(folder, *rows):
    with (folder / "train.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def test_it_prints_the_plan_and_writes_nothing(check, tmp_path):
    output = check("trainer.tensor_parallel=2", "algorithm.updates_per_batch=2")
    assert "7 to train on, 3 held out" in output.out
    assert "2 tasks x 4 = 8 episodes, then 2 grpo update(s)" in output.out
    assert "tensor 2 x pipeline 1 x data 1" in output.out
    assert output.err == ""
    assert not (tmp_path / "run").exists()


def test_it_plans_for_devices_that_are_elsewhere(check):
    output = check("cluster.device=npu", "cluster.devices=4").out
    assert "Assuming 4 NPU(s)" in output
    assert "4 x vllm" in output


@pytest.mark.slow
def test_it_loads_no_ray_and_runs_from_a_script_without_a_main_guard(tiny, tmp_path):
    code = "import sys, agentic_rl.cli.main as m; assert not m.main() and 'ray' not in sys.modules"
    job = write_job(tmp_path, tiny())
    (script := tmp_path / "script.py").write_text(code)
    assert not subprocess.call([sys.executable, script, "check", "--config-path", job])


def test_one_row_without_a_column_among_many_is_found(check, tmp_path):
    sound = [{"question": "a longer question", "answer": "1"}] * 500
    add_rows(tmp_path, *sound, {"answer": "1"}, *sound)
    errors = check(status=1).err
    assert "train.jsonl, line 508:" in errors
    assert "KeyError: 'question'" in errors


def test_prompts_that_overflow_only_once_rendered_are_named(check, tmp_path):
    add_rows(tmp_path, *[{"question": "7" * 60, "answer": "1"}] * 6)
    said = check("rollout.max_context_tokens=64")
    assert "6 of the 13 prompts in" in said.err
    assert "7 to train on, 3 held out, 6 too long" in said.out
    errors = check("rollout.max_context_tokens=64", "data.prompt_column=null", status=1).err
    assert "failed on 6 of" in errors
    assert "(also line 9, line 10, line 11, line 12, line 13)" in errors
    assert "the context holds 64" in errors


@pytest.mark.parametrize(
    ("template", "status", "message"),
    [
        ("{{ raise_exception('no users') }}", 1, "last roles are user: no users"),
        ("{{ messages[0].content }}", 1, "leaves out"),
        (CHATML.replace("assistant\n", "assistant\nWell: "), 0, "rewrites earlier turns"),
    ],
)
def test_the_chat_template(check, tmp_path, template, status, message):
    (tmp_path / "model/chat_template.jinja").write_text(template)
    assert message in check(status=status).err


def test_the_scripted_model_answers_after_a_thought_that_the_prompt_opens(check, tmp_path):
    template = CHATML.replace("assistant\n", "assistant\n<think>")
    (tmp_path / "model/chat_template.jinja").write_text(template)
    asks = "await chat.complete([{'role': 'user', 'content': 'Hi'}])"
    agent = f"async def solve(task, chat):\n    return float(({asks}).text[-2])"
    (tmp_path / "agent.py").write_text(agent)
    assert "thoughts are kept apart" in check("rollout.max_new_tokens=64").out


def test_a_prompt_that_leaves_no_room_for_a_reply_draws_a_warning(check):
    errors = check("rollout.max_context_tokens=200", "rollout.max_new_tokens=195").err
    assert "leave a reply less than rollout.max_new_tokens" in errors


def test_an_agent_that_blocks_for_too_long(check, tmp_path):
    agent = "import time\nasync def solve(task, chat):\n    time.sleep(0.2)\n    return 1"
    (tmp_path / "agent.py").write_text(agent)
    assert "did not finish within 0.1 s" in check("agent.timeout_s=0.1", status=1).err


def test_a_run_dir_that_cannot_be_made(check, tmp_path):
    assert "not a folder that you" in check(f"run.dir={tmp_path}/train.jsonl/a", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize(("gib", "status"), [(1.4, 0), (1, 1)])
def test_a_cpu_must_hold_only_episodes_like_those_tried(check, tmp_path, monkeypatch, gib, status):
    monkeypatch.setattr("agentic_rl.devices.cpu.usable_memory_bytes", lambda: int(gib * 2**30))
    config = json.loads((file := tmp_path / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 2**18}))
    errors = check(f"rollout.max_context_tokens={2**18}", status=status).err
    assert ("does not fit" if status else "episodes like those tried fit, but") in errors


@pytest.mark.slow
def test_a_model_that_needs_real_values_is_not_sized_and_not_refused(check, tmp_path):
    (tmp_path / "model/model.safetensors").unlink()
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 330}
    config = {"model_type": "gpt2", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "model/config.json").write_text(json.dumps(config | sizes))
    output = check("trainer.backend=hf")  # it looks for padding among the ids
    assert "cannot take a dry run: transformers." in output.err
    assert "GiB" not in output.out
