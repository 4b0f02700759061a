from pathlib import Path

import pytest

from agentic_rl.config.unused import unused_keys
from agentic_rl.errors import UserError
from tests.support.jobs import load_config

MINIMAL = """\
model: {path: owner/name}  # 模型
data: {train: train.jsonl}
agent: {path: "agent.py:solve"}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The config's folder, which is not the working directory."""
    folder = tmp_path / "my 配置 (1)"
    folder.mkdir()
    for name in ("train.jsonl", "agent.py"):
        (folder / name).touch()
    monkeypatch.chdir(tmp_path)
    return folder


def load(folder, text=MINIMAL, overrides=(), name="params.yaml", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return load_config(folder / name, list(overrides))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["params.yaml", "params.v2.yml"])
def test_a_file_however_it_was_saved(folder, name, encoding):
    text = (MINIMAL + "trainer:\n  lr: 3e-6\nrollout:\n").replace("\n", "\r\n")
    config = load(folder, text, name=name, encoding=encoding)
    assert (config.trainer.lr, config.model.path) == (3e-6, "owner/name")
    assert config.data.train == str(folder / "train.jsonl")
    assert config.agent.path == f"{folder}/agent.py:solve"
    assert config.run.dir == Path.cwd() / "runs" / Path(name).stem


def test_any_key_is_overridden_without_a_plus_and_paths_follow_the_shell(folder):
    Path("数据, v=2.jsonl").touch()
    overrides = [
        "algorithm.kl_coef=1e-3",
        "+run.seed=4",
        "run.dir=out/${run.seed}",
        "data.eval=数据, v=2.jsonl",
        "data.train=openai/gsm8k:main:train",
        "trainer.adam_betas=[0.8,0.9]",
        "trainer.max_grad_norm=null",
    ]
    config = load(folder, overrides=overrides)
    assert (config.algorithm.kl_coef, config.run.dir) == (1e-3, Path.cwd() / "out/4")
    assert config.data.eval == str(Path.cwd() / "数据, v=2.jsonl")
    assert config.data.train == "openai/gsm8k:main:train"
    assert (config.trainer.adam_betas, config.trainer.max_grad_norm) == ((0.8, 0.9), None)


def test_defaults_compose_and_each_path_is_relative_to_its_own_file(folder):
    (folder / "base.yaml").write_text(MINIMAL + "run: {steps: 7, seed: 1}")
    (folder / "data").mkdir()
    for name in ("small", "large"):
        (folder / f"data/{name}.yaml").write_text(f"eval: {name}.jsonl")
        (folder / f"data/{name}.jsonl").touch()
    text = "defaults: [base, data: small, _self_]\nrun: {seed: 2}"
    config = load(folder, text, ["data=large"])
    assert (config.run.steps, config.run.seed) == (7, 2)
    assert config.data.train == str(folder / "train.jsonl")
    assert config.data.eval == str(folder / "data/large.jsonl")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "rollout.group_sise=4",
            "unknown key rollout.group_sise; did you mean rollout.group_size?",
        ),
        ("run.lr=1", "unknown key run.lr; did you mean critic.lr or trainer.lr?"),
        ("trainer.learning_rate=1", "did you mean critic.lr or trainer.lr?"),
        ("trianer.lr=1", "unknown key trianer; did you mean trainer?"),
        ("run.steps=many", "run.steps should be a valid integer, not 'many'"),
        ("run.steps=true", "run.steps should be a number, not True"),
        ("trainer.lr=.nan", "trainer.lr should be a finite number"),
        ("trainer.micro_batch_tokens=0", "greater than or equal to 1, or should be 'auto', not 0"),
        ("trainer.lr_schedule=cosin", "did you mean cosine?"),
        ("rollout.min_new_tokens=99999", "rollout.min_new_tokens is more than"),
        ("rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("data.eval=nothing.jsonl", "nothing.jsonl does not exist"),
        ("data.eval=openai/gsm8k", "owner/name[:subset]:split"),
        ("model.path=./nothing", "model.path: "),
        ("agent.path=solve", "does not exist; write file.py:name or module:name"),
        ("run.seed=${nowhere}", "run.seed: Interpolation key 'nowhere' not found"),
        ("run.seed=[1", "not valid YAML"),
        ("lr=1", "did you mean critic.lr or trainer.lr?"),
    ],
)
def test_a_bad_override_is_named(folder, override, message):
    with pytest.raises(UserError) as error:
        load(folder, overrides=[override])
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys"),
        ("- a", "must hold keys"),
        (MINIMAL + "run:\n\tsteps: 1", "params.yaml, line 5: invalid YAML"),
        (MINIMAL + "data: {}", "line 4: invalid YAML: found duplicate key data"),
        (MINIMAL + "run: 3", "run should hold keys, such as run.dir, not 3"),
        (MINIMAL + "lr: 3", "unknown key lr; did you mean critic.lr or trainer.lr?"),
        (MINIMAL + "run: {steps: '???'}", "run.steps: Missing mandatory value"),
        (MINIMAL + "defaults: [nothing, _self_]", "cannot find nothing"),
        (MINIMAL.replace("train.jsonl", "trian.jsonl"), "(1)/train.jsonl?"),
        ("run: {steps: 1}", "3 problems:\n  model.path is required\n  data.train is required"),
    ],
)
def test_a_bad_file_is_named(folder, text, message):
    with pytest.raises(UserError) as error:
        load(folder, text)
    assert message in str(error.value)


def test_a_missing_file_is_named(folder):
    (folder / "params.yaml").touch()
    with pytest.raises(UserError, match=r"param\.yaml does not exist; did you mean .*params\.yaml"):
        load_config(folder / "param.yaml", [])


def test_a_key_without_effect_draws_a_warning(folder):
    assert unused_keys(load(folder), agent_is_plugin=False) == []
    config = load(folder, overrides=["algorithm.kl_estimator=k2"])
    assert unused_keys(config, agent_is_plugin=False) == [
        ("algorithm.kl_estimator", "algorithm.kl_coef is 0")
    ]
