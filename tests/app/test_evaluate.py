import shutil

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import REPOSITORY, read_lines, run_command, write_job
from tests.support.services import completion, service

AGENT = """
from agentic_rl import use_tools
def echo(text: str) -> str:
    return text
async def solve(task, chat):
    if task["answer"] == "9":
        raise KeyError("broken")
    run = await use_tools(chat, [{"role": "user", "content": task["question"]}], [echo])
    return {"right": run.answer == "7", "calls": run.calls / 4}
"""


def evaluate(job, *words, status=0):
    assert main(["eval", "--config-path", str(job), *map(str, words)]) == status
    return [
        row for file in sorted(job.parent.glob("run/*/*_stats.jsonl")) for row in read_lines(file)
    ]


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    return write_job(tmp_path, "api-model", AGENT, rollout={"backend": "remote"})


def test_a_remote_model_on_two_data_sets(remote, tmp_path, capsys):
    def answer(body):
        call = {
            "id": "a",
            "type": "function",
            "function": {"name": "echo", "arguments": '{"text": "7"}'},
        }
        last = body["messages"][-1]
        return (
            completion(last["content"])
            if last["role"] == "tool"
            else completion(None, tool_calls=[call])
        )

    data = ("--data", tmp_path / "test.jsonl", "--data", tmp_path / "train.jsonl")
    with service(answer) as (url, heard):
        test, train = evaluate(remote, f"model.base_url={url}", "rollout.eval_samples=2", *data)
    assert (test["failed"], train["failed"], train["episodes"]) == ({"KeyError": 2}, {}, 14)
    assert test["reward"]["mean"] == test["avg_reward"] == pytest.approx(1.25 * 2 / 3)
    assert test["graded_reward"] == 1.25
    assert [test[k] for k in ("pass_k", "Pass@k", "avg_tool_call")] == [2, 2 / 3, 1]
    assert test["reward_parts"] == {"right": 2 / 3, "calls": 1 / 6}
    assert len(read_lines(tmp_path / "run/evaluations" / test["episodes_file"])) == 6
    assert heard[0][1]["model"] == "api-model"
    output = capsys.readouterr().out
    assert "failed, so counted as 0: 2 KeyError" in output
    assert "pass@2    0.667  (95%: 0.208 to 0.939, over 3 tasks)" in output


def test_a_failure_in_several_sets_is_explained_once(remote, tmp_path, capsys):
    shutil.copy(tmp_path / "test.jsonl", tmp_path / "again.jsonl")
    data = ("--data", tmp_path / "test.jsonl", "--data", tmp_path / "again.jsonl")
    with service(lambda _: completion("7")) as (url, _):
        assert len(evaluate(remote, f"model.base_url={url}", *data)) == 2
    assert capsys.readouterr().err.count("an episode failed") == 1


def test_a_refused_key_stops_it_and_is_not_shown(remote, capsys):
    with service(lambda _: (401, {"error": {"message": "bad key sk-secret"}})) as (url, _):
        assert not evaluate(remote, f"model.base_url={url}", status=1)
    evaluate(remote, "model.api_key_env=sk-secret", status=1)
    errors = capsys.readouterr().err
    assert "refuses the key" in errors
    assert "sk-secret" not in errors


def test_a_remote_model_cannot_be_trained(remote, capsys):
    assert main(["--config-path", str(remote)]) == 1
    assert "cannot be trained" in capsys.readouterr().err


def test_a_checkpoint_is_scored_as_a_folder_with_its_weights_is(tiny, tmp_path):
    checkpoint = tmp_path / "earlier/checkpoints/step_000002"
    (checkpoint / "policy/weights").mkdir(parents=True)
    shutil.copy(tiny(seed=1) / "model.safetensors", checkpoint / "policy/weights")
    shutil.copy(REPOSITORY / "tests/loop/format_1/checkpoints/step_000002/state.json", checkpoint)
    job = write_job(tmp_path, tiny())
    evaluate(job)
    history = evaluate(job, "--checkpoint", tmp_path / "earlier")
    history += (row for row in evaluate(job, f"model.path={tiny(seed=1)}") if row not in history)
    folder = tmp_path / "run/evaluations"
    before, restored, same = (
        [
            episode["turns"][0]["sampled_ids"]
            for episode in read_lines(folder / row["episodes_file"])
        ]
        for row in history
    )
    assert before != restored == same
    evaluate(job, "--checkpoint", tiny(), status=1)


@pytest.mark.slow
def test_vllm_gives_the_embedded_samplers_greedy_score(needs_vllm, tiny, tmp_path):
    run_command("eval", "--config-path", job := write_job(tmp_path, tiny()), "rollout.backend=vllm")
    vllm, embedded = evaluate(job)
    assert vllm["reward"] == embedded["reward"]
