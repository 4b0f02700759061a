from types import SimpleNamespace

import pyarrow.parquet
import pytest
import yaml

from agentic_rl.compat.agentsdk.fitting import fitted
from agentic_rl.config.load import load_job
from agentic_rl.errors import UserError

COMMON = {"tokenizer_name_or_path": ".", "agent_name": "math", "agent_engine_wrapper_path": "my.py"}
PATHS = {"data_path": "data", "load_params_path": "mcore", "save_params_path": "out"}
SEVEN = COMMON | PATHS | {"train_iters": 3}
MINDSPEED = COMMON | {
    "model_name": "qwen3-4b",
    "train_backend": "mindspeed_rl",
    "mindspeed_rl": PATHS,
}
VERL_FILES = {"train_files": "rows.parquet", "val_files": "rows.parquet"}
VERL = COMMON | {"model_name": "qwen3-4b", "train_backend": "verl", "verl": VERL_FILES}


def verl(**keys):
    return VERL | {"verl": VERL_FILES | keys}


@pytest.fixture
def load(tmp_path):
    for name in ("my.py", "mcore", "data_packed_input_ids_document.idx"):
        (tmp_path / name).touch()
    pyarrow.parquet.write_table(pyarrow.table({"n": range(50)}), tmp_path / "rows.parquet")

    def load(keys, overrides=""):
        (tmp_path / "params.yaml").write_text(yaml.safe_dump(keys))
        return load_job(tmp_path / "params.yaml", overrides.split())

    return load


def assert_has(job, expected):
    assert {key: job.config.flat()[key] for key in expected} == expected


def test_seven_keys_get_agentsdks_fixed_settings(load, tmp_path):
    job = load(SEVEN)
    assert job.warnings == []
    assert_has(
        job,
        {
            "model.mcore_weights": str(tmp_path / "mcore"),
            "data.train": str(tmp_path / "data"),
            "run.dir": str(tmp_path / "out"),
            "run.steps": 3,
            "trainer.lr": 1e-7,
            "algorithm.kl_coef": 0.05,
            "algorithm.kl_estimator": "k1",
            "rollout.group_size": 2,
        },
    )


def test_either_kind_of_key_can_be_overridden(load):
    overrides = "rollout_n=8 mindspeed_rl.train_iters=40 lr_warmup_fraction=0.1 trainer.lr=1e-5"
    job = load(MINDSPEED | {"kl_penalty": "low_var_kl", "lr": 1e-3}, overrides)
    assert job.warnings == []
    assert "trainer.lr" not in job.translated_keys
    assert_has(
        job,
        {
            "trainer.lr": 1e-5,
            "trainer.warmup_steps": 4,
            "algorithm.updates_per_batch": 16 * 8 // 16,
            "algorithm.kl_estimator": "k3",
            "data.view": "strings",
        },
    )


def test_verl_counts_epochs_and_mini_batches_in_prompts(load):
    job = load(VERL, "verl.ppo_mini_batch_size=4 verl.adv_estimator=gae lam=0.9")
    expected = {"run.steps": 2 * (50 // 8), "algorithm.updates_per_batch": 2, "run.eval_every": 0}
    assert_has(job, expected | {"algorithm.kl_coef": 0, "algorithm.gae_lambda": 0.9})


def test_every_key_that_is_not_honoured_is_named(load):
    [warning] = load(SEVEN | {"comment": "mine"}).warnings
    assert warning.endswith("no effect here: comment")
    overrides = "dtype=float16 mindspeed_rl.blocking=true max_num_seqs=8"
    substitute, unused = load(MINDSPEED, overrides).warnings
    assert substitute.endswith("float16 is not supported, so bfloat16 is used")
    assert unused.endswith(": mindspeed_rl.blocking, max_num_seqs")


@pytest.mark.parametrize("keys", [MINDSPEED, VERL], ids=["mindspeed_rl", "verl"])
def test_kl_in_the_reward_and_its_controller_are_honoured(load, keys):
    overrides = "use_kl_in_reward=true kl_coef=0.02 kl_penalty=mse"
    job = load(keys, f"{overrides} kl_ctrl_type=adaptive kl_target=0.3 kl_horizon=500")
    expected = {"coef": 0.02, "in": "reward", "estimator": "k2", "target": 0.3, "horizon": 500}
    assert_has(job, {f"algorithm.kl_{name}": value for name, value in expected.items()})
    assert job.warnings == []


@pytest.mark.parametrize(
    ("keys", "overrides", "expected"),
    [
        (MINDSPEED, "kl_ctrl_type=adaptive", {"kl_in": "loss", "kl_target": 0.1}),
        (MINDSPEED, "kl_ctrl_type=adaptive kl_coef=0", {"kl_coef": 0, "kl_target": None}),
        (MINDSPEED, "kl_penalty=full algorithm.kl_estimator=k3", {"kl_estimator": "k3"}),
        (VERL, "verl.use_kl_loss=true", {"kl_coef": 0.001, "kl_in": "loss"}),
        (VERL, "verl.policy_loss_mode=gpg", {"loss": "cross_entropy"}),
        (VERL, "verl.policy_loss_mode=kl-cov algorithm.loss=cispo", {"loss": "cispo"}),
        (VERL, "verl.ppo_epochs=2", {"loss": "ppo", "dual_clip": 3}),
    ],
)
def test_the_objective_is_the_one_that_the_file_asks_for(load, keys, overrides, expected):
    assert_has(load(keys, overrides), {f"algorithm.{k}": v for k, v in expected.items()})


def test_verls_nodes_and_either_limit_on_a_reply_are_honoured(load):
    job = load(VERL, "verl.nnodes=2 max_tokens=4096")
    assert_has(job, {"cluster.devices": 16, "rollout.max_new_tokens": 4096})
    job = load(VERL, "max_tokens=4096 verl.max_response_length=512")
    assert_has(job, {"rollout.max_new_tokens": 512})


def test_what_follows_from_a_key_follows_its_override(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    pyarrow.parquet.write_table(pyarrow.table({"n": range(90)}), "more.parquet")
    job = load(VERL, "data.train=more.parquet rollout.tasks_per_step=30 lr_warmup_fraction=0.5")
    assert_has(job, {"run.steps": 6, "trainer.warmup_steps": 3, "algorithm.updates_per_batch": 2})
    assert load(SEVEN, "save_params_path=out").config.run.dir == elsewhere / "out"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (SEVEN | {"train_iters": "3"}, "train_iters should be a whole number, not '3'"),
        (SEVEN | {"train_iters": 0}, "train_iters should be at least 1"),
        (COMMON, "load_params_path is required"),
        (MINDSPEED | {"train_backend": "fsdp"}, "should be mindspeed_rl or verl"),
        (MINDSPEED | {"test_only": True}, "test_only cannot be honoured"),
        (SEVEN | {"lr": 1e-3}, "lr cannot be honoured in a file without train_backend"),
        (MINDSPEED | {"use_kl_in_rewrd": True}, "did you mean use_kl_in_reward"),
        (MINDSPEED | {"kl_penalty": "abs"}, "not 'abs'; change it, or set algorithm.kl_estimator"),
        (verl(use_kl_loss=True, kl_loss_type="full"), "verl.kl_loss_type should be"),
        (verl(use_kl_loss=True) | {"use_kl_in_reward": True}, "cannot both be honoured"),
        (verl(policy_loss_mode="clip-cov"), "policy_loss_mode should be vanilla or gpg"),
        (verl(warmup_style="cosine", num_cycles=2), "num_cycles must be 0.5"),
        (SEVEN | {"save_params_path": "mcore"}, "must not be the folder of"),
    ],
)
def test_a_fault_is_named_in_the_files_own_terms(load, keys, message):
    with pytest.raises(UserError, match=message):
        load(keys)


@pytest.mark.parametrize(
    ("accelerators", "context", "expected"),
    [
        (8, 32768, (8, 4, 4, 8192, 8192)),
        (6, 8192, (6, 2, 2, 4096, 4096)),
        (None, 100, ("auto", 1, 1, 50, 50)),
    ],
)
def test_fitting_to_the_devices_and_the_model(load, accelerators, context, expected):
    sizes = {"num_key_value_heads": 4, "num_attention_heads": 28, "intermediate_size": 18944}
    model = SimpleNamespace(max_position_embeddings=context, num_hidden_layers=28, **sizes)
    keys = fitted(load(SEVEN).config.flat(), model, accelerators)
    names = ["cluster.devices", "trainer.tensor_parallel", "rollout.tensor_parallel"]
    names += ["rollout.max_prompt_tokens", "rollout.max_new_tokens"]
    assert tuple(keys[name] for name in names) == expected


def test_use_tensorboard_starts_that_tracker_and_verls_names_serve_any(load):
    named = VERL | {"verl": VERL_FILES | {"project_name": "maths", "experiment_name": "first"}}
    names = {"trackers.project": "maths", "trackers.run_name": "first"}
    assert_has(load(named, "use_tensorboard=true"), names | {"trackers.use": ["tensorboard"]})
    assert_has(load(named, "trackers.use=wandb"), names | {"trackers.use": ["wandb"]})
    assert load(named).config.trackers.use == ()
    assert "no effect here: verl.experiment_name, verl.project_name" in load(named).warnings[0]
