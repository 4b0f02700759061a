"""AgentSDK's two generations of YAML, translated to our keys."""

import difflib
import json
import math
import re
from pathlib import Path
from typing import Any

from agentic_rl.compat.foreign_config import (
    KL_ESTIMATORS,
    NO_TIMEOUT_S,
    VERL_DUAL_CLIP,
    ForeignConfig,
    Keys,
    RowCounter,
    dotted,
)
from agentic_rl.errors import UserError

# Every key of the second generation, by section. Each of the first kind shapes what is learned,
# so it is honoured or refused, unless the other keys leave it idle in AgentSDK too.
_LEARNING_KEYS = {
    "": """clip_grad clip_ratio entropy_coeff gamma kl_coef kl_ctrl_type kl_horizon kl_penalty
        kl_target lam lr lr_warmup_fraction max_model_len max_prompt_length max_steps max_tokens
        min_lr min_p rollout_n temperature test_only top_k top_p use_kl_in_reward
        use_stepwise_advantage weight_decay""",
    "mindspeed_rl.": "adv_estimator epochs global_batch_size mini_batch_size train_iters",
    "verl.": """adv_estimator grad_clip kl_loss_coef kl_loss_type loss_agg_mode max_response_length
        min_lr_ratio num_cycles policy_loss_clip_cov_lb policy_loss_clip_cov_ratio
        policy_loss_clip_cov_ub policy_loss_kl_cov_ratio policy_loss_mode policy_loss_ppo_kl_coef
        ppo_epochs ppo_mini_batch_size total_epochs total_training_steps train_batch_size
        use_kl_loss val_only warmup_style""",
}
_OTHER_KEYS = {
    "": """actor_rollout_dispatch_size agent_engine_wrapper_path agent_name dataset_additional_keys
        dtype enable_expert_parallel enable_prefix_caching enforce_eager gpu_memory_utilization
        infer_expert_parallel_size infer_pipeline_parallel_size infer_tensor_parallel_size
        max_num_batched_tokens max_num_seqs model_name num_gpus_per_node num_node
        num_scheduler_steps offload_train_grad offload_train_optimizer offload_train_param
        test_before_train tokenizer_name_or_path train_backend trust_remote_code use_tensorboard""",
    "mindspeed_rl.": """blocking data_path expert_model_parallel_size
        gemm_gradient_accumulation_fusion load_params_path micro_batch_size
        moe_alltoall_overlap_comm moe_tp_extend_ep pipeline_model_parallel_size
        recompute_granularity recompute_method recompute_num_layers reset_position_ids
        save_interval save_params_path seq_length shape_order swap_optimizer
        tensor_model_parallel_size test_data_path use_remove_padding variable_seq_lengths""",
    "verl.": """balance_batch ckpt_content dataloader_num_workers entropy_from_logits_with_chunking
        experiment_name fsdp_optimizer_offload fsdp_param_offload nnodes ppo_max_token_len_per_gpu
        project_name save_freq test_freq train_files truncation val_batch_size val_before_train
        val_files""",
}


def is_agentsdk(tree: dict[str, Any]) -> bool:
    return bool(tree.keys() & {"agent_engine_wrapper_path", "tokenizer_name_or_path"})


def with_absolute_path(override: str) -> str:
    """The override, with a path in it resolved from the working directory, as for our keys."""
    key, _, value = override.partition("=")
    is_path = re.fullmatch(r"(mindspeed_rl\.|verl\.)?\w+_(path|files)", key)
    is_hub_name = key == "tokenizer_name_or_path" and not Path(value).exists()
    if not is_path or is_hub_name or value in ("", "null"):
        return override
    return f"{key}={json.dumps(str(Path(value).expanduser().absolute()), ensure_ascii=False)}"


def translate(tree: dict[str, Any], own_keys: Keys, rows_of: RowCounter) -> tuple[Keys, list[str]]:
    """Our keys for an AgentSDK file.

    Some follow from `own_keys`, which the user set in our terms.
    """
    values = dotted(tree, lambda name: name in ("mindspeed_rl", "verl"))
    file = ForeignConfig(values, own_keys, rows_of)
    keys = {
        "model.path": file.text("tokenizer_name_or_path"),
        "agent.path": file.text("agent_engine_wrapper_path"),
        "agent.name": file.text("agent_name"),
        "agent.timeout_s": NO_TIMEOUT_S,
        "run.seed": 1234,
    }
    keys |= _second_generation(file) if "train_backend" in tree else _seven_keys(file)
    return keys, file.warnings()


def _names(keys: dict[str, str]) -> list[str]:
    return [section + name for section, names in keys.items() for name in names.split()]


def _seven_keys(file: ForeignConfig) -> Keys:
    keys = {
        **_checkpoints(file, ""),
        "data.train": file.text("data_path"),
        "run.steps": file.whole("train_iters"),
        "run.save_every": 1000,
        "model.dtype": "bfloat16",
        "algorithm.kl_coef": 0.05,
        "algorithm.kl_estimator": "k1",
        "algorithm.entropy_coef": 0.001,
        "rollout.tasks_per_step": 2,
        "rollout.group_size": 2,
        "rollout.temperature": 0.2,
        "rollout.top_k": 50,
        "rollout.top_p": 0.9,
        "rollout.min_p": 0.01,
        "rollout.max_new_tokens": 8192,
        "rollout.max_prompt_tokens": 8192,
        "rollout.max_context_tokens": 16384,
        "rollout.memory_fraction": 0.4,
        "rollout.tensor_parallel": 4,
        "trainer.tensor_parallel": 4,
        "trainer.lr": 1e-7,
        "cluster.devices": 8,
    }
    learning = {name.rpartition(".")[2] for name in _names(_LEARNING_KEYS)}
    if given := [name for name in file.unread() if name.rpartition(".")[2] in learning]:
        raise UserError(
            f"{given[0]} cannot be honoured in a file without train_backend, whose settings "
            "AgentSDK fixes. Remove it, or use one of our keys, such as trainer.lr"
        )
    return keys


def _checkpoints(file: ForeignConfig, section: str) -> Keys:
    return {
        "model.mcore_weights": file.text(f"{section}load_params_path"),
        "run.dir": file.text(f"{section}save_params_path"),
        "run.export_mcore": True,
    }


def _second_generation(file: ForeignConfig) -> Keys:
    backend = file.choice("train_backend", {"mindspeed_rl": _mindspeed, "verl": _verl})
    known = _names(_LEARNING_KEYS) + _names(_OTHER_KEYS)
    if unknown := [name for name in file.unread() if name not in known]:
        close = difflib.get_close_matches(unknown[0], known, n=1)
        raise UserError(f"unknown key {unknown[0]}{f'; did you mean {close[0]}?' if close else ''}")
    if only := [name for name in ("test_only", "verl.val_only") if file.flag(name)]:
        raise UserError(f"{only[0]} cannot be honoured: a run always trains")
    # The model's own config says more than its name, and a task has all its row's columns.
    file.accept("model_name", "dataset_additional_keys")
    keys = _shared(file) | _trackers(file)
    keys |= backend(file, file.effective("rollout.group_size", keys["rollout.group_size"]))
    warmup = int(
        file.number("lr_warmup_fraction", 0) * file.effective("run.steps", keys["run.steps"])
    )
    if keys["algorithm.name"] == "ppo":
        keys |= {
            "algorithm.gamma": file.number("gamma", 1),
            "algorithm.gae_lambda": file.number("lam", 1),
        }
    return keys | {"trainer.warmup_steps": warmup}


def _shared(file: ForeignConfig) -> Keys:
    clip = file.number("clip_ratio", 0.2)
    nodes = max(file.whole("num_node", 1), file.whole("verl.nnodes", 1))
    if file.choice("dtype", {"bfloat16": False, "float16": True}):  # it is the sampler's alone
        file.substitutions.append("dtype: float16 is not supported, so bfloat16 is used")
    return {
        "model.dtype": "bfloat16",
        "agent.max_steps": file.whole("max_steps", 5),
        "agent.stepwise": file.flag("use_stepwise_advantage"),
        "algorithm.clip_low": clip,
        "algorithm.clip_high": clip,
        "algorithm.entropy_coef": file.number("entropy_coeff", 0.001),
        "rollout.group_size": file.whole("rollout_n", 2),
        "rollout.temperature": file.number("temperature", 0.6),
        "rollout.top_k": max(0, file.whole("top_k", 20, least=-1)) or None,
        "rollout.top_p": file.number("top_p", 1),
        "rollout.min_p": file.number("min_p", 0.01),
        "rollout.max_prompt_tokens": file.whole("max_prompt_length", 2048),
        "rollout.max_context_tokens": file.whole("max_model_len", 16384),
        "rollout.memory_fraction": file.number("gpu_memory_utilization", 0.85),
        "rollout.tensor_parallel": file.whole("infer_tensor_parallel_size", 4),
        "trainer.lr": file.number("lr", 1e-6),
        "trainer.weight_decay": file.number("weight_decay", 0.01),
        "cluster.devices": file.whole("num_gpus_per_node", 8) * nodes,
        "cluster.address": "auto" if nodes > 1 else None,
    }


def _trackers(file: ForeignConfig) -> Keys:
    if not file.flag("use_tensorboard") and not file.sets("trackers.use"):
        return {}
    return {
        "trackers.use": "tensorboard",
        "trackers.project": file.text("verl.project_name", "agentic_rl"),
        "trackers.run_name": file.text("verl.experiment_name", None),
    }


def _mindspeed(file: ForeignConfig, group_size: int) -> Keys:
    tasks = file.effective(
        "rollout.tasks_per_step", file.whole("mindspeed_rl.global_batch_size", 16)
    )
    episodes_an_update = file.whole("mindspeed_rl.mini_batch_size", 16)
    method = file.choice("mindspeed_rl.adv_estimator", {"group_norm": "grpo", "gae": "ppo"})
    return {
        **_checkpoints(file, "mindspeed_rl."),
        **_controlled_kl(file, "reward" if file.flag("use_kl_in_reward") else "loss"),
        "data.train": file.text("mindspeed_rl.data_path"),
        "data.eval": file.text("mindspeed_rl.test_data_path", None),
        "data.view": "strings",
        "algorithm.name": method,
        "algorithm.updates_per_batch": math.ceil(tasks * group_size / episodes_an_update),
        "algorithm.epochs_per_batch": file.whole("mindspeed_rl.epochs", 1),
        "rollout.tasks_per_step": tasks,
        "rollout.max_new_tokens": file.whole("max_tokens", 8192),
        "trainer.max_grad_norm": file.number("clip_grad", 1),
        "trainer.recompute": bool(file.text("mindspeed_rl.recompute_granularity", None)) or "auto",
        "trainer.tensor_parallel": file.whole("mindspeed_rl.tensor_model_parallel_size", 4),
        "trainer.pipeline_parallel": file.whole("mindspeed_rl.pipeline_model_parallel_size", 1),
        "trainer.expert_parallel": file.whole("mindspeed_rl.expert_model_parallel_size", 1),
        "run.steps": file.whole("mindspeed_rl.train_iters", 1),
        "run.save_every": file.whole("mindspeed_rl.save_interval", 1000),
        "run.eval_every": 0,
    }


def _verl(file: ForeignConfig, group_size: int) -> Keys:
    tasks = file.effective("rollout.tasks_per_step", file.whole("verl.train_batch_size", 8))
    train = file.text("verl.train_files")
    tasks_an_update = file.whole("verl.ppo_mini_batch_size", 16)
    if not (steps := file.whole("verl.total_training_steps", None)):
        rows = file.rows_of(file.effective("data.train", train))
        steps = file.whole("verl.total_epochs", 2) * max(1, rows // tasks)
    updates, epochs = math.ceil(tasks / tasks_an_update), file.whole("verl.ppo_epochs", 1)
    losses = {"vanilla": "ppo", "gpg": "cross_entropy"}  # GPG's is -advantage * log-prob
    loss = file.choice("verl.policy_loss_mode", losses, "algorithm.loss")
    schedule = file.effective("trainer.lr_schedule", file.text("verl.warmup_style", "constant"))
    if schedule == "cosine" and file.number("verl.num_cycles", 0.5) != 0.5:
        raise UserError("verl.num_cycles must be 0.5: a cosine schedule here falls once")
    limits = (file.whole(name, None) for name in ("max_tokens", "verl.max_response_length"))
    return {
        **_verl_kl(file),
        "data.train": train,
        "data.eval": file.text("verl.val_files"),
        "data.view": "verl",
        "algorithm.name": file.choice("verl.adv_estimator", {"grpo": "grpo", "gae": "ppo"}),
        "algorithm.aggregation": file.text("verl.loss_agg_mode", "token-mean"),
        "algorithm.loss": loss,
        "algorithm.dual_clip": VERL_DUAL_CLIP if loss == "ppo" and updates * epochs > 1 else None,
        "algorithm.updates_per_batch": updates,
        "algorithm.epochs_per_batch": epochs,
        "rollout.tasks_per_step": tasks,
        "rollout.max_new_tokens": min(filter(None, limits), default=2048),
        "trainer.max_grad_norm": file.number("verl.grad_clip", 1),
        "trainer.lr_schedule": schedule,
        "trainer.min_lr": file.number("verl.min_lr_ratio", 0)
        * file.effective("trainer.lr", file.number("lr", 1e-6)),
        "run.steps": steps,
        "run.save_every": max(0, file.whole("verl.save_freq", 1000, least=-1)),
        "run.eval_every": max(0, file.whole("verl.test_freq", -1, least=-1)),
    }


def _verl_kl(file: ForeignConfig) -> Keys:
    in_reward, in_loss = file.flag("use_kl_in_reward"), file.flag("verl.use_kl_loss")
    if in_reward and in_loss:
        raise UserError(
            "use_kl_in_reward and verl.use_kl_loss cannot both be honoured, as a run has one KL "
            "penalty; turn one off"
        )
    if not in_loss:
        return _controlled_kl(file, "reward") if in_reward else {}
    estimators = {"low_var_kl": "k3"} | KL_ESTIMATORS
    return {
        "algorithm.kl_coef": file.number("verl.kl_loss_coef", 0.001),
        "algorithm.kl_estimator": file.choice(
            "verl.kl_loss_type", estimators, "algorithm.kl_estimator"
        ),
    }


def _controlled_kl(file: ForeignConfig, place: str) -> Keys:
    """The KL penalty that the top-level keys describe, in the loss or in the reward."""
    if not (coef := file.effective("algorithm.kl_coef", float(file.number("kl_coef", 0.05)))):
        return {}
    keys = {
        "algorithm.kl_coef": coef,
        "algorithm.kl_in": place,
        "algorithm.kl_estimator": file.choice(
            "kl_penalty", KL_ESTIMATORS, "algorithm.kl_estimator"
        ),
    }
    if file.choice("kl_ctrl_type", {"fixed": False, "adaptive": True}):
        keys["algorithm.kl_target"] = file.number("kl_target", 0.1)
        keys["algorithm.kl_horizon"] = file.whole("kl_horizon", 10_000)
    return keys
