"""Runs with several models: each one's gradient, checkpoint and export."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from agentic_rl.app.layout import fit_layout
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import from_json
from agentic_rl.models.registry import read_architecture
from agentic_rl.testing import byte_tokenizer
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.pieces import open_tensors
from tests.support import reference
from tests.support.jobs import load_config, read_lines, run, write_small_job
from tests.support.local import CPU
from tests.support.services import completion, service
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow

# The policy plays two roles with opposite rewards, and the checker has two turns.
AGENT = """
import os, zlib
from pathlib import Path

def end_the_checkers_sampler(note):
    import psutil
    from agentic_rl.runtime.heartbeat import FILE_VARIABLE

    note.touch()
    wanted = str(Path(os.environ[FILE_VARIABLE]).with_name("sampler 1"))
    for process in psutil.Process().parent().children():
        if process.status() != "zombie" and process.environ().get(FILE_VARIABLE) == wanted:
            process.kill()

def said(text):
    return [{"role": "user", "content": text}]

async def solve(task, chat, listeners=()):
    if (note := os.environ.get("KILL_ONCE")) and not os.path.exists(note):
        end_the_checkers_sampler(Path(note))
    for role in listeners:
        await chat.complete(said(task["question"]), role=role)
    answer = await chat.complete(said(task["question"]), role="solver")
    doubt = await chat.complete(said(task["question"]), role="checker")
    rival = await chat.complete(said("beat " + ascii(answer.text)), role="rival")
    again = [*said(task["question"]), doubt.message, *said(ascii(answer.text))]
    verdict = await chat.complete(again, role="checker")
    won, right = (zlib.crc32(ascii(r.text).encode()) / 2**32 for r in (rival, verdict))
    return {"solver": won, "rival": -won, "checker": right}
"""
TEMPLATE = (
    "{% for m in messages %}<|im_start|>[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>[assistant] {% endif %}"
)
FOLDERS = {"policy": "policy", "checker": "roles.checker"}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """The checker has another family, size and tokenizer."""
    folder = tmp_path_factory.mktemp("checker")
    save_model(folder, "qwen3-moe", 1, vocab_size=264, hidden_size=48, eos_token_id=257)
    byte_tokenizer().save_pretrained(folder)
    return {"policy": tiny(), "checker": folder}


def write(folder, models, listeners=None, trainer=None, **sections):
    (folder / "own.jinja").write_text(TEMPLATE)
    checker = {"path": str(models["checker"]), "train": True, "chat_template": "own.jinja"}
    return write_small_job(
        folder,
        models["policy"],
        AGENT,
        roles={
            "models": {"checker": checker | {"lr": 3e-3}, **(listeners or {})},
            "played_by": {"solver": "policy", "rival": "policy"},
        },
        trainer={"max_grad_norm": None, **(trainer or {})},
        run={"steps": 3, "save_every": 1, "keep_checkpoints": 3},
        **sections,
    )


def reference_gradient(model, episodes, roles):
    """GRPO's, from plain transformers: each role against its own mean, over the model's tokens."""
    terms = []
    for role in roles:
        for number in {episode.group for episode in episodes}:
            group = [episode for episode in episodes if episode.group == number]
            rewards = torch.tensor([episode.role_rewards[role] for episode in group]).double()
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                for index, turn in enumerate(episode.turns):
                    if turn.role == role:
                        prompt = reference.prompt_of(episode.turns, index)
                        logprobs, _ = reference.score(model, prompt, turn.sampled_ids, 0.7)
                        terms.append(-advantage * logprobs)
    torch.cat(terms).mean().backward()
    return reference.gradients(model)


def assert_each_gradient_is_the_references(run_dir, models):
    """After one update, Adam's first moment is a tenth of the gradient."""
    episodes = list(map(from_json, read_lines(run_dir / "episodes/step_000001.jsonl")))
    for name, roles in {"policy": ["solver", "rival"], "checker": ["checker"]}.items():
        found = open_tensors(run_dir / "checkpoints/step_000001" / FOLDERS[name] / "exp_avg")
        for key, own in reference_gradient(reference.load(models[name]), episodes, roles).items():
            assert (10 * found[key] - own).norm() <= 1e-4 * own.norm(), (name, key)
    first = next(turn for turn in episodes[0].turns if turn.role == "checker")
    asked = f"<|im_start|>[user] {episodes[0].task['question']}<|im_end|><|im_start|>[assistant] "
    assert first.context_ids == AutoTokenizer.from_pretrained(models["checker"]).encode(asked)


def cut_back(run_dir, target):
    """A copy of the run, as if it had been killed in its second step."""
    lost = shutil.ignore_patterns("export", "best", "step_00000[23]*")
    shutil.copytree(run_dir, target, ignore=lost)
    record = json.loads((target / "run.json").read_text())
    (target / "run.json").write_text(json.dumps(record | {"exported_step": None}))
    lines = (run_dir / "metrics.jsonl").read_text().splitlines(keepends=True)
    (target / "metrics.jsonl").write_text("".join(lines[:2]))
    return target


def assert_same_weights(one, other):
    torch.testing.assert_close(dict(WeightFiles(one)), dict(WeightFiles(other)), atol=0, rtol=0)


def assert_same_exports(one, other):
    for folder in ("export", "export/roles/checker"):
        assert_same_weights(one / folder, other / folder)


def test_under_ray_each_model_learns_its_own_turns_and_resumes_through_a_samplers_death(
    models, tiny, tmp_path
):
    with service(lambda _: completion("hm")) as (url, heard):
        listeners = {
            "judge": {"path": str(tiny("qwen2"))},
            "user": {"path": "remote-model", "base_url": url, "api_key_env": "ITS_KEY"},
        }
        job = write(tmp_path, models, listeners, trainer={"offload": True})
        words, key = [job, "agent.options.listeners=[user,judge]"], {"ITS_KEY": "sk-0123456789abc"}
        run(*words, **key)
        resumed = cut_back(tmp_path / "run", tmp_path / "resumed")
        said = run(*words, f"run.dir={resumed}", KILL_ONCE=str(tmp_path / "killed"), **key)

    assert_each_gradient_is_the_references(tmp_path / "run", models)
    assert "Resuming after step 1" in said.stdout
    assert "samplers are replaced" in said.stdout + said.stderr
    assert_same_exports(tmp_path / "run", resumed)
    assert {headers["Authorization"] for headers, _ in heard} == {"Bearer sk-0123456789abc"}
    for row in read_lines(resumed / "metrics.jsonl")[1:]:
        assert max(row["logprob_gap/max"], row["models/checker/logprob_gap/max"]) < 1e-4
        assert (row["policy/lr"], row["models/checker/policy/lr"]) == (1e-2, 3e-3)
        assert (row["roles/judge/turns"], row["roles/user/turns"], row["episodes/failed"]) == (
            4,
            4,
            0,
        )


def test_each_model_is_exported_evaluated_and_replayed_as_its_own(models, cli, tmp_path):
    job, run_dir = write(tmp_path, models), tmp_path / "run"
    cli("--config-path", job)
    assert_each_gradient_is_the_references(run_dir, models)
    final = run_dir / "export/roles/checker"
    assert AutoTokenizer.from_pretrained(final).chat_template == TEMPLATE

    for step, folder in (("3", final), ("best", run_dir / "best/roles/checker")):
        cli(
            "export",
            run_dir,
            "--step",
            step,
            "--role-model",
            "checker",
            "--output",
            tmp_path / step,
        )
        assert_same_weights(tmp_path / step, folder)
        assert AutoTokenizer.from_pretrained(tmp_path / step).chat_template == TEMPLATE
    words = ("export", run_dir, "--output", tmp_path / "none", "--role-model", "solver")
    assert "has no model solver" in cli(*words, status=1)

    rows = read_lines(run_dir / "metrics.jsonl")
    before, after = (f"roles/checker: {rows[n]['eval/roles/checker/reward']:.3f}" for n in (0, -1))
    assert before != after
    assert after in cli("eval", "--config-path", job, "--checkpoint", run_dir)
    assert "the role checker, played by checker" in cli("rollout", "--config-path", job)
    assert "checker is trained" in cli("check", "--config-path", job)

    replay = ("--config-path", job, f"rollout.replay={run_dir}", f"run.dir={tmp_path / 'again'}")
    swapped = cli(*replay, f"roles.models.checker.path={models['policy']}", status=1)
    assert "do not spell its text in checker's tokenizer" in swapped
    cli(*replay, "correction.mode=none")
    assert_each_gradient_is_the_references(tmp_path / "again", models)

    longer = ("--config-path", job, "run.steps=4")
    frozen = ("roles.models.checker.train=false", "roles.models.checker.lr=null")
    assert "trains checker; restore that" in cli(*longer, *frozen, status=1)
    other = f"roles.models.checker.path={final}"
    assert "roles.models.checker.path: " in cli(*longer, other, status=1)
    branch = (f"run.start_from={run_dir}", f"run.dir={tmp_path / 'branch'}")
    assert "trains other roles.models" in cli(*longer, *branch, *frozen, status=1)


@pytest.mark.parametrize(
    ("trainer", "algorithm"),
    [({"lora_rank": 2}, {"kl_coef": 0.1}), ({"backend": "hf"}, {"name": "ppo", "kl_coef": 0.1})],
    ids=["lora", "hf ppo"],
)
def test_each_model_has_its_own_reference_and_critic(models, cli, tmp_path, trainer, algorithm):
    job = write(tmp_path, models, trainer=trainer, algorithm=algorithm)
    cli("--config-path", job, "data.eval=null")
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    for prefix in ("", "models/checker/"):
        assert abs(rows[0][f"{prefix}policy/kl"]) < 1e-8 < abs(rows[-1][f"{prefix}policy/kl"])
    resumed = cut_back(tmp_path / "run", tmp_path / "resumed")
    cli("--config-path", job, "data.eval=null", f"run.dir={resumed}")
    assert_same_exports(tmp_path / "run", resumed)


def test_other_models_sample_on_the_last_devices(models, tmp_path):
    job = write(tmp_path, models, {"judge": {"path": str(models["policy"]), "replicas": 2}})

    def devices(*overrides):
        config = load_config(job, ["rollout.backend=vllm", *overrides])
        layout = fit_layout(
            config, read_architecture(models["policy"]), AvailableDevices(CPU, None)
        )
        return [list(own.devices) for own in layout.roles.values()]

    assert devices() == [[0], [0], [1], [2, 3]]
    apart = devices("cluster.placement=disaggregated", "roles.models.checker.tensor_parallel=2")
    assert apart == [[0], [1], [2, 3], [4, 5]]
    with pytest.raises(UserError, match="needs more than 3, and it has 3"):
        devices("cluster.devices=3")
