"""The commands, for a job that has `env` and `policy`."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml
from safetensors.torch import load_file

import agentic_rl
from agentic_rl.app.embodied.job import load_embodied
from agentic_rl.cli.main import main
from agentic_rl.config.load import EmbodiedJobError, load_job
from agentic_rl.embodied import load_policy
from agentic_rl.embodied.cluster import Trainer, Worker
from agentic_rl.embodied.config import marks_by_key
from agentic_rl.embodied.feed import held_out_seeds
from agentic_rl.errors import UserError
from agentic_rl.loop.training import Training
from agentic_rl.report.html import describe_runs
from tests.support.embodied import FILE, config_of, run_without_ray
from tests.support.jobs import REPOSITORY, read_lines

JOB = {
    "env": {"path": f"{FILE}:Point", "count": 4, "decisions_per_step": 7, "eval_episodes": 5},
    "policy": {"hidden": [16]},
    "algorithm": {"minibatch_size": 16},
    "run": {"dir": "run", "steps": 4, "save_every": 2},
}
SAC = ["algorithm.name=sac", "algorithm.updates_per_step=3", "algorithm.replay_size=40"]
GRPO = ["algorithm.name=grpo", "algorithm.group_size=2"]
EXPERT = [f"demonstrations.path={FILE}:expert", "demonstrations.updates_per_step=3"]
OWN = [*GRPO, f"policy.path={FILE}:Linear"]
KINDS = {
    "ppo": ["env.workers=2"],
    "pendulum": ["env.path=null", "env.id=Pendulum-v1", "env.max_episode_steps=20"],
    "discrete": ["env.path=null", "env.id=CartPole-v1", "policy.chunk=2"],
    "cnn": ["policy.kind=cnn", "env.options.sees=[camera]", "algorithm.epochs_per_batch=1"],
    "grpo": GRPO,
    "own": OWN,
    "sac": [*SAC, "algorithm.warmup_steps=1"],
    "cnn sac": [*SAC, "policy.kind=cnn", "env.options.sees=[camera]"],
    "rlpd": [*SAC, *EXPERT, "algorithm.name=rlpd", "env.options.helped=true", "policy.chunk=3"],
    "sde": [*EXPERT, "demonstrations.cloning_steps=3", "policy.kind=flow", "policy.chunk=3"],
    "noise": [
        *EXPERT,
        "demonstrations.cloning_steps=1",
        "policy.kind=flow",
        "policy.flow_method=noise",
    ],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(yaml.safe_dump(JOB))


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns all that was printed, given the exit status that is expected."""
    run_without_ray(monkeypatch)

    def run(*words, status=0):
        config = [] if words[:1] == ("export",) else ["--config-path", "job.yaml"]
        found, printed = main([*words, *config]), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def rows(run="run"):
    found = read_lines(Path(run, "metrics.jsonl"))
    return [{key: row[key] for key in row if not key.startswith("time/")} for row in found]


def weights(run):
    return load_file(f"{run}/export/model.safetensors")


def killed_in_step(number, monkeypatch, command, *overrides):
    step = Training._step

    async def dying(training, own):
        if own == number:
            raise KeyboardInterrupt
        await step(training, own)

    with monkeypatch.context() as patches:
        patches.setattr(Training, "_step", dying)
        command(*overrides, status=75)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_run_resumes_to_the_same_weights(kind, command, monkeypatch):
    assert "went well" in command("check", *KINDS[kind])
    command(*KINDS[kind], "run.dir=whole")
    killed_in_step(4, monkeypatch, command, *KINDS[kind])
    printed = command(*KINDS[kind])
    assert "Resuming after step 2" in printed
    assert "warning" not in printed
    torch.testing.assert_close(weights("run"), weights("whole"), atol=0, rtol=0)
    assert rows() == rows("whole")
    assert rows()[-1]["policy/grad_norm"] > 0
    assert "critic/q" in rows()[-1] or rows()[-1]["logprob_gap/max"] < 1e-4


def test_a_simulator_that_does_not_repeat_itself_resumes_with_a_warning(command):
    command("env.options.fault=unseeded")
    assert "new episodes begin" in command("env.options.fault=unseeded", "run.steps=5")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        [
            "env.count=16",
            "env.decisions_per_step=20",
            "algorithm.minibatch_size=160",
            "algorithm.gamma=0.5",
        ],
        [*GRPO, "env.count=32", "algorithm.group_size=8", "algorithm.minibatch_size=160"],
        [
            "algorithm.name=sac",
            "algorithm.gamma=0.5",
            "algorithm.initial_alpha=0.02",
            "algorithm.minibatch_size=64",
        ],
        [
            *KINDS["sde"],
            "demonstrations.updates_per_step=60",
            "demonstrations.lr=0.01",
            "policy.hidden=[64,64]",
            "run.steps=3",
        ],
    ],
    ids=["ppo", "grpo", "sac", "cloning"],
)
def test_it_learns(overrides, command):
    command("trainer.lr=0.01", "run.steps=10", *overrides)
    assert rows()[-1]["eval/reward"] > rows()[0]["eval/reward"] / 2.5


def test_the_export_acts_as_the_evaluation_did(command):
    command(*KINDS["pendulum"])
    command("export", "run", "--step", "4", "--output", "out")
    policy, env, total = load_policy("out"), gymnasium.make("Pendulum-v1"), 0.0
    assert policy.statistics.count == rows()[-1]["env/steps"] == 4 * 4 * 7
    for seed in held_out_seeds(config_of(env__eval_episodes=5)):
        observation, _ = env.reset(seed=seed)
        for _ in range(20):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward / 5
    assert total == pytest.approx(rows()[-1]["eval/reward"], rel=1e-5)
    assert f"return {rows()[-1]['eval/reward']:.3f} (95%: " in command("eval", *KINDS["pendulum"])
    assert "but the environment has observation['position']" in command("eval", status=1)
    assert "it has 2, 4" in command("export", "run", "--step", "3", "--output", "no", status=1)


def test_an_export_runs_no_code_that_it_names(command):
    command(*OWN)
    assert re.search(r"success 0\.\d+ \(95%: 0\.\d+ to 0\.\d+\)", command("eval", *OWN))
    with pytest.raises(UserError, match="pass that class as path="):
        load_policy("run/best")
    assert load_policy("run/best", path=f"{FILE}:Linear").act({"position": [0, 0]}).shape == (2,)


def test_the_report_has_curves_episodes_and_videos(command):
    command("env.video=true", "env.workers=2")
    [run] = describe_runs([Path("run")], ())
    assert run["problems"] == []
    assert {"eval/reward", "eval/success", "reward/mean", "env/steps"} < run["curves"].keys()
    assert (len(run["training"]["groups"]), len(run["heldOut"]["groups"])) == (8, 10)
    assert [step for step, _ in run["videos"]] == [0, 4]


def with_faults(*names):
    Path("faults").mkdir()
    for name in names:
        Path("faults", name).touch()
    return [f"env.options.faults={Path('faults').absolute()}", "env.eval_episodes=0"]


def test_a_failing_simulator_is_replaced_and_is_never_a_reward(command):
    printed = command(*with_faults("nan", "raise"), "env.count=1")
    assert "the physics blew up" in printed
    assert "not finite" in printed
    assert [(row["env/steps"], row["env/replaced"]) for row in rows()] == [
        (7 * n, 2) for n in (1, 2, 3, 4)
    ]
    assert {row["env/length"] for row in rows() if row["episodes/total"]} == {10}
    assert not any(row["policy/skipped_updates"] for row in rows())


def test_a_simulator_that_keeps_failing_stops_the_run_after_a_save(command):
    keys = [*with_faults(*"abcde"), "env.options.fault=raise", "env.decisions_per_step=4"]
    assert "allows no more" in command(*keys, "run.max_restarts=0", status=1)
    assert Path("run/checkpoints/step_000001").exists()


def test_collecting_runs_ahead_of_learning(command):
    command("cluster.max_staleness=1")
    assert [row["episodes/staleness"] for row in rows()[1:]] == [0, 1, 1, 1]


def test_in_real_time_neither_side_waits_for_the_other(command, monkeypatch):
    """The robot is given twenty turns in step 2, and none after step 3."""
    learn, call, calls = Trainer.learn, Worker.call, []

    async def slow_learn(trainer, *args):
        before = len(calls)
        while trainer.weights.version == 1 and len(calls) < before + 20:
            await asyncio.sleep(0)
        return await learn(trainer, *args)

    async def stalling_call(worker, method, weights, *args):
        if weights.version >= 2:
            await asyncio.Event().wait()
        calls.append(weights.version)
        return await call(worker, method, weights, *args)

    monkeypatch.setattr(Trainer, "learn", slow_learn)
    monkeypatch.setattr(Worker, "call", stalling_call)
    keys = ["env.realtime=true", "env.eval_episodes=0", "env.count=1", "env.options.helped=true"]
    command(*SAC, *keys, "algorithm.name=rlpd", "run.steps=6")
    steps = [row["env/steps"] for row in rows()]
    assert steps[2] - steps[1] >= 19 * 7
    assert steps[4] == steps[5]
    assert rows()[5]["policy/grad_norm"] > 0
    assert rows()[5]["replay/demonstrations"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.cout=2"], "no key env.cout; did you mean env.count?"),
        (["env.count=0"], "env.count should be greater than or equal to 1, not 0"),
        (["env.id=CartPole-v1"], "either env.id or env.path"),
        (["env=3"], "env should hold keys"),
        (["run.epochs=2"], "run.epochs is not for a job with env"),
        (["env.path=no.py:make"], "no.py does not exist"),
        (["env.path=null", "env.id=Pendulm-v1"], "Did you mean: `Pendulum`"),
        (["env.options.colour=1"], "unexpected keyword argument 'colour'"),
        ([f"env.path={FILE}:misshapen"], "observation has the shape (1,), but its space says (2,)"),
        (["env.options.sees=[camera]"], "mlp cannot see images"),
        (["env.options.sees=[words]"], "cannot read a text"),
        ([*KINDS["discrete"], *SAC], "need continuous actions"),
        (["env.options.helped=true"], "the environment replaced an action"),
        ([f"policy.path={FILE}:Linear"], "ppo needs a value()"),
        ([*OWN, *SAC], "gradients to pass through"),
        ([*OWN, "policy.chunk=2"], "must give actions of shape (2, 2, 2)"),
        ([*OWN, "policy.options.error=0.1"], "sample() and score() differ"),
        ([*OWN, "policy.options.width=1"], "policy.options"),
    ],
)
def test_check_names_what_is_wrong(overrides, message, command):
    assert message in command("check", *overrides, status=1)
    assert not Path("run").exists()


def test_a_resume_is_of_the_same_run(command):
    command()
    assert "has finished" in command()
    assert "policy.chunk is 2, but the run" in command("policy.chunk=2", status=1)
    assert "already at step 4" in command("run.steps=3", status=1)
    assert "trainer.lr was 0.0003, and is now 0.1" in command("trainer.lr=0.1", "run.steps=5")
    assert main(["--config-path", "run/config.yaml", "run.steps=6"]) == 0
    assert "for training, `check` and `eval` only" in command("plan", status=1)


@pytest.mark.parametrize(
    "file", sorted(REPOSITORY.glob("configs/embodied/*.yaml")), ids=lambda f: f.stem
)
def test_a_recipe_loads(file, warnings):
    with pytest.raises(EmbodiedJobError) as found:
        load_job(file, [])
    load_embodied(found.value, [])
    assert [line for line in warnings if "no effect" in line] == []


def test_the_manual_has_every_key_of_its_own():
    page, shared = (
        (REPOSITORY / "docs/embodied.md").read_text(),
        ("run", "guards", "cluster", "trackers", "security"),
    )
    assert [k for k in marks_by_key() if not k.startswith(shared) and f"`{k}`" not in page] == []


@pytest.mark.slow
def test_a_language_models_job_imports_none_of_it():
    code = "import sys, agentic_rl.cli.main, agentic_rl.app.jobs, agentic_rl.app.train\n"
    code += "assert not [m for m in sys.modules if 'embodied' in m or 'gymnasium' in m]"
    subprocess.run([sys.executable, "-c", code], check=True)


def with_ray(*overrides):
    words = [sys.executable, "-m", "agentic_rl", "--config-path", "job.yaml", *overrides]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(command):
    keys = "env.workers=2", "algorithm.epochs_per_batch=1"  # Adam magnifies rounding in each update
    command("run.dir=alone", *keys)
    run = agentic_rl.train("job.yaml", "cluster.device=cpu", "cluster.devices=2", *keys)
    torch.testing.assert_close(weights("run"), weights("alone"))
    assert rows()[-1] == pytest.approx(rows("alone")[-1], abs=1e-4)
    assert (run.dir / "report.html").exists()


@pytest.mark.slow
def test_a_simulator_that_dies_or_hangs_is_replaced():
    keys = "run.stall_timeout_s=20", "run.max_restarts=10", "cluster.device=cpu"
    printed = with_ray(*with_faults("exit", "hang"), *keys)
    assert "in _strike" in printed
    assert [row["env/steps"] for row in rows()] == [28, 56, 84, 112]
    assert rows()[-1]["env/replaced"] >= 2


def test_a_replay_buffer_keeps_its_discount(command):
    command(*SAC, "run.steps=2")
    assert "algorithm.gamma is 0.5" in command(*SAC, "algorithm.gamma=0.5", status=1)
