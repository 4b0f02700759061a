"""The `roles` section: its paths, and what it refuses."""

import re

import pytest

from agentic_rl.config.unused import unused_keys
from agentic_rl.errors import UserError
from tests.support.jobs import load_config, write_job

API = "roles.models.u={path: gpt, base_url: 'http://127.0.0.1:1'}"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "second").mkdir()
    (tmp_path / "own.jinja").touch()
    model = {"path": "second", "chat_template": "own.jinja", "train": True}
    return write_job(tmp_path, tmp_path, roles={"models": {"c": model}})


def test_paths_are_relative_to_where_they_were_written(job, tmp_path, monkeypatch):
    (tmp_path / "here/third").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert load_config(job, []).roles.models["c"].path == str(tmp_path / "second")
    models = load_config(job, ["roles.models.c.path=third", API]).roles.models
    assert models["c"].path == str(tmp_path / "here/third")
    assert (models["c"].chat_template, models["u"].path) == (tmp_path / "own.jinja", "gpt")


def test_a_model_has_its_own_keys_and_the_runs_others(job):
    ours = ["rollout.backend=vllm", "model.dtype=float32", "model.tool_format=tags"]
    theirs = ["roles.models.c.lr=0.5", "roles.models.c.tensor_parallel=2"]
    own = load_config(job, ours + theirs).of_model("c")
    assert (own.trainer.lr, own.trainer.tensor_parallel, own.rollout.tensor_parallel) == (0.5, 1, 2)
    assert (own.model.dtype, own.model.tool_format) == ("float32", "auto")


def test_the_api_section_serves_a_roles_api(job, monkeypatch):
    monkeypatch.setenv("AGENTIC_RL_WORKERS", "2")

    def unused(*more):
        config = load_config(job, ["api.max_concurrency=5", *more])
        assert config.api.of_this_worker().max_concurrency == 3
        return [key for key, _ in unused_keys(config, agent_is_plugin=False)]

    assert (unused(), unused(API)) == (["api.max_concurrency"], [])


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["roles.models.c.path=./gone"], "roles.models: c.path: "),
        (["roles.models.d.train=true"], "roles.models.d.path is required"),
        (["roles.models.d=x"], "roles.models.d should hold keys, such as path"),
        (["roles.models.c.trains=true"], "unknown key roles.models.c.trains; its keys are path"),
        (["roles.checker.path=x"], "goes in roles.models.checker"),
        (["roles.played_by={a/b: c}"], "roles.played_by.a/b should be a letter"),
        (["roles.played_by.a=d"], "roles.played_by.a is d, and the models are policy, c"),
        (["roles.played_by.c=policy"], "the model of that name plays it already"),
        (["roles.played_by.policy=c"], "policy always stands for model.path"),
        ([API, "roles.models.u.train=true"], "roles.models.u.train cannot go with base_url"),
        (["roles.models.c.api_key_env=KEY"], "roles.models.c.api_key_env needs a base_url"),
        (["roles.models.c.train=false", "roles.models.c.lr=1"], "lr needs train: true"),
        (["roles.models.c.lr=0", "trainer.min_lr=1e-9"], "roles.models.c: trainer.min_lr is more"),
        (["cluster.placement=auto"], "place only the policy's samplers"),
        (["curriculum.stages=[{steps: 1}]"], "so no curriculum.stages"),
        (["algorithm.name=sft"], "no demonstrations"),
        (["algorithm.name=tempo"], "tempo learns from one conversation, so it takes no roles"),
        (["algorithm.name=opsd"], "opsd learns from one conversation"),
    ],
)
def test_what_cannot_work_is_refused(job, overrides, said):
    with pytest.raises(UserError, match=re.escape(said)):
        load_config(job, overrides)
