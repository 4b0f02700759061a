import sys

import pyarrow.parquet
import pytest
import yaml

from agentic_rl.compat.verl import keys
from agentic_rl.config.load import ConfigText, load_job
from agentic_rl.config.schema import defaults
from agentic_rl.config.unused import unused_keys
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_function

PLAIN = "A.model.path=org/model data.train_files=a.parquet"
GRADED = f"{PLAIN} custom_reward_function.path=reward.py"
GRPO = "algorithm.adv_estimator=grpo A.rollout.n=4"
DAPO = f"""{GRPO} data.train_batch_size=32 data.gen_batch_size=96 data.max_response_length=2000
    algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc
    algorithm.filter_groups.max_num_gen_batches=10 reward_model.reward_manager=dapo"""
BUFFER = "reward_model.overlong_buffer"
OVERLONG = f"{DAPO} {BUFFER}.enable=True {BUFFER}.len=500 {BUFFER}.penalty_factor=1.0"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").touch(0o644)
    for name in "ab":
        pyarrow.parquet.write_table(pyarrow.table({"n": range(50)}), f"{name}.parquet")


def load(words="", base=GRADED):
    words = f"{base} {words}".replace("A.", "actor_rollout_ref.")
    return load_job(ConfigText("{}"), words.split())


def assert_has(job, expected):
    pairs = (word.split("=") for word in expected.split())
    wanted = {key: yaml.safe_load(value) for key, value in pairs}
    assert {key: job.config.flat()[key] for key in wanted} == wanted


def test_verls_defaults_apply(tmp_path):
    job = load()
    assert (job.warnings, job.translated_keys) == ([], frozenset())
    assert unused_keys(job.config, agent_is_plugin=False) == []
    assert job.config.run.dir == tmp_path / "checkpoints/verl_examples/gsm8k"
    assert job.config.agent.path == f"{tmp_path}/reward.py:compute_score"
    assert_has(
        job,
        """algorithm.name=ppo algorithm.gae_lambda=1 algorithm.dual_clip=3 algorithm.kl_coef=0
        algorithm.updates_per_batch=4 critic.updates_per_batch=4 critic.epochs_per_batch=1
        critic.value_clip=0.5 trainer.weight_decay=0.01 trainer.backend=hf run.epochs=30
        rollout.tasks_per_step=1024 rollout.group_size=1 rollout.max_context_tokens=1024
        run.save_every=0 trackers.use=[] cluster.devices=auto""",
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            f"{GRPO} data.train_batch_size=64 ++A.actor.ppo_mini_batch_size=16 A.rollout.top_k=-1 "
            "A.actor.use_kl_loss=True algorithm.norm_adv_by_std_in_grpo=False",
            "algorithm.name=grpo algorithm.updates_per_batch=4 algorithm.kl_coef=0.001 "
            "algorithm.kl_in=loss algorithm.kl_estimator=k3 algorithm.divide_by_std=false "
            "rollout.top_k=null",
        ),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.lam=0.9 "
            "algorithm.gamma=0.5 trainer.critic_warmup=3 A.actor.ppo_epochs=2",
            "algorithm.kl_in=reward algorithm.kl_estimator=k1 algorithm.kl_target=0.1 "
            "algorithm.gamma=0.5 critic.gae_lambda=0.9 critic.warmup_steps=2 "
            "critic.epochs_per_batch=2",
        ),
        (
            f"{OVERLONG} A.actor.clip_ratio_high=0.28 A.actor.ppo_mini_batch_size=8 "
            "A.actor.clip_ratio_c=10.0",
            "algorithm.max_draws=30 algorithm.overlong_share=0.25 algorithm.clip_high=0.28 "
            "algorithm.dual_clip=10 rollout.tasks_per_step=32",
        ),
        (f"{OVERLONG} reward_model.reward_manager=naive", "algorithm.overlong_share=0"),
        (
            f"{DAPO} algorithm.filter_groups.enable=False",
            "algorithm.max_draws=1 rollout.tasks_per_step=96",
        ),
        (
            "A.actor.clip_ratio=0.3 A.actor.clip_ratio_high=null",
            "algorithm.clip_low=0.2 algorithm.clip_high=0.3",
        ),
        (
            f"{GRPO} A.actor.policy_loss.loss_mode=gspo",
            "algorithm.loss=gspo algorithm.aggregation=seq-mean-token-mean algorithm.dual_clip=",
        ),
        (
            "data.train_files=[a.parquet,b.parquet] data.train_batch_size=8 trainer.total_epochs=5 "
            "A.actor.optim.lr_warmup_steps_ratio=0.1 A.actor.optim.warmup_style=cosine "
            "A.actor.optim.lr=1.0 A.actor.optim.min_lr_ratio=0.5",
            "trainer.warmup_steps=6 trainer.lr_schedule=cosine trainer.min_lr=0.5",
        ),
        (
            "A.actor.megatron.tensor_model_parallel_size=2 trainer.nnodes=2 "
            "A.actor.optim.lr_decay_style=linear A.actor.optim.clip_grad=3",
            "trainer.backend=megatron trainer.tensor_parallel=2 cluster.devices=16 "
            "cluster.address=auto trainer.lr_schedule=linear trainer.max_grad_norm=3",
        ),
        (
            f"{GRPO} A.model.lora_rank=8 algorithm.rollout_correction.rollout_is=sequence",
            "trainer.lora_rank=8 trainer.lora_alpha=16 correction.mode=truncate "
            "correction.level=sequence",
        ),
        (
            "trainer.logger=[console,wandb] trainer.project_name=p data.val_files=b.parquet "
            "+custom_reward_function.reward_kwargs.path=x +data.apply_chat_template_kwargs.a=1",
            'trackers.use=["wandb"] trackers.project=p rollout.eval_temperature=0 run.eval_every=0 '
            'agent.options={"path":"x"} model.chat_template_kwargs={"a":1}',
        ),
        (
            "A.rollout.n=2 algorithm.adv_estimator=remax algorithm.name=dapo trainer.lr=0.5 "
            "A.actor.optim.lr=1.0 rollout.tasks_per_step=512 A.rollout.dtype=float16 "
            "model.dtype=float32",
            "algorithm.clip_high=0.28 trainer.lr=0.5 algorithm.updates_per_batch=2",
        ),
    ],
)
def test_a_recipe_keeps_its_meaning(words, expected):
    assert_has(load(words), expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm.adv_estimator=remax", "not 'remax'; change it, or set algorithm.name"),
        ("A.actor.optim.lr=fast", "actor.optim.lr should be a number, not 'fast'"),
        ("A.actor.use_kl_los=True", "did you mean actor_rollout_ref.actor.use_kl_loss?"),
        ("trainer.warmup_step=1", "did you mean trainer.warmup_steps?"),
        ("A.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "see algorithm.kl_in"),
        ("A.rollout.multi_turn.enable=True", "Set it to False; our nearest is agent.path"),
        ("algorithm.use_pf_ppo=True A.actor.shuffle=True", "2 problems:.*we have none like it"),
        ("+A.model.override_config.rope_theta=1", "rope_theta cannot be honoured"),
        ("critic.model.path=org/other", "the critic here has org/model"),
        (f"{OVERLONG} {BUFFER}.penalty_factor=0.1", "see algorithm.overlong_share"),
        (f"{OVERLONG} algorithm.filter_groups.metric=seq_reward", "should be score or acc"),
        ("reward_model.enable=True", "the two scores are added; see agent.path"),
        ("trainer.logger=clearml", "see trackers.use"),
        ("data.train_files=null", "data.train_files is required"),
    ],
)
def test_what_cannot_be_honoured_is_refused(words, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        load(words)


def test_the_keys_of_large_models_are_translated():
    job = load(
        "A.actor.strategy=megatron A.rollout.expert_parallel_size=4 "
        "+A.actor.optim.override_optimizer_config.optimizer_cpu_offload=True"
    )
    assert_has(job, "rollout.expert_parallel=4 trainer.adam_on_host=true correction.bfloat16=false")
    assert not job.warnings


def test_a_reward_model_alone_gives_the_reward():
    words = """reward_model.enable=True reward_model.model.path=org/judge trainer.n_gpus_per_node=4
        reward_model.enable_resource_pool=True reward_model.nnodes=1 reward_model.n_gpus_per_node=4
        reward_model.rollout.tensor_model_parallel_size=2"""
    job = load(words, base=PLAIN)
    assert_has(job, "reward_model.path=org/judge reward_model.replicas=2 cluster.devices=8")
    assert load_function(job.config.agent.path, "agent.path")("any reply") == 0


def test_nothing_is_dropped_silently():
    job = load(
        "A.actor.fsdp_config.param_offload=True A.actor.kl_loss_coef=0.5 data.truncation=left "
        "A.rollout.val_kwargs.temperature=1 A.rollout.val_kwargs.top_p=0.7 "
        "A.actor.optim.weight_decay=0.1"
    )
    cut, held_out, critic, idle = job.warnings
    assert "left out, not cut" in cut
    assert "training's top_p" in held_out
    assert "critic.optim.weight_decay is 0.1 here, where verl's would be 0.01" in critic
    assert idle.endswith("fsdp_config.param_offload, actor_rollout_ref.actor.kl_loss_coef")


def test_a_file_has_verls_shape_and_its_paths_follow_the_shell(tmp_path):
    tree = {
        "actor_rollout_ref": {"model": {"path": "org/model", "_target_": "verl.Model"}},
        "data": {"train_files": "a.parquet", "shuffle": False, "sampler": {"class_path": None}},
        "custom_reward_function": {"path": "reward.py", "name": "grade"},
    }
    (file := tmp_path / "configs/job.yaml").parent.mkdir()
    file.write_text(yaml.safe_dump(tree))
    job = load_job(file, [])
    assert job.warnings == []
    assert_has(job, f"data.train={tmp_path}/a.parquet data.shuffle=false")
    assert job.config.agent.path == f"{tmp_path}/reward.py:grade"


def test_without_a_reward_file_verls_package_grades(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "verl", None)  # wherever it is installed
    with pytest.raises(UserError, match=r"Set custom_reward_function\.path"):
        load(base=PLAIN)
    monkeypatch.delitem(sys.modules, "verl")
    (tmp_path / "site/verl").mkdir(parents=True)
    (tmp_path / "site/verl/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert load(base=PLAIN).config.agent.path == "verl.utils.reward_score:default_compute_score"


@pytest.mark.parametrize(
    ("word", "ours"),
    [
        ("algorithm.adv_estimator=grpo", "ours is algorithm.name"),
        ("critic.optim.lr=1", "critic.optim.lr is verl's key, and ours is critic.lr"),
        ("algorithm.use_pf_ppo=true", "we have none like it"),
    ],
)
def test_a_stray_key_in_a_config_of_ours_is_told_our_name(word, ours):
    with pytest.raises(UserError, match=ours):
        load(word, base="model.path=org/m data.train=a.parquet agent.path=reward.py run.dir=out")


def test_the_tables_name_only_keys_of_ours():
    named = {own for own, _ in keys.RENAMED.values()} | set(keys.DERIVED.values())
    named |= {own for _, own in keys.LIMITED.values() if own and " " not in own}
    assert named - set(defaults()) == set()
