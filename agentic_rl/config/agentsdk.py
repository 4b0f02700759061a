"""AgentSDK's two generations of YAML, translated to our keys and fitted to what is at hand."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.config.paths import existing, origin_key
from agentic_rl.core.errors import UserError
from agentic_rl.data.tasks import read_tasks

Keys = dict[str, Any]  # ours, by dotted name
_KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_NO_TIMEOUT_S = 7 * 24 * 3600


@dataclass(frozen=True)
class Translation:
    keys: Keys
    warnings: list[str]


@dataclass(frozen=True)
class AtHand:
    """What a translated config is fitted to."""

    model: Any  # its Hugging Face config
    accelerators: int | None  # None on a CPU


def is_agentsdk(tree: dict[str, Any]) -> bool:
    return bool(tree.keys() & {"agent_engine_wrapper_path", "tokenizer_name_or_path"})


def with_absolute_path(override: str) -> str:
    """As with our own keys, a path on the command line is relative to the working directory."""
    key, _, value = override.partition("=")
    is_path = re.fullmatch(r"(mindspeed_rl\.|verl\.)?\w+_(path|files)", key)
    is_hub_name = key == "tokenizer_name_or_path" and not Path(value).exists()
    if not is_path or is_hub_name or value in ("", "null"):
        return override
    return f"{key}={json.dumps(str(Path(value).expanduser().absolute()), ensure_ascii=False)}"


def translate(tree: dict[str, Any], own_keys: Keys, folder: Path) -> Translation:
    """`own_keys` are what the user has set in our terms, from which others may follow."""
    file = _File(tree, own_keys, folder)
    keys = {
        "model.path": file.text("tokenizer_name_or_path"),
        "agent.path": file.text("agent_engine_wrapper_path"),
        "agent.name": file.text("agent_name"),
        "agent.timeout_s": _NO_TIMEOUT_S,
        "run.seed": 1234,
    }
    keys |= _second_generation(file) if "train_backend" in tree else _seven_keys(file)
    return Translation(keys, file.warnings())


def fitted(keys: Keys, at_hand: AtHand) -> Keys:
    """New values for keys that were written for 8 NPUs and a model with a long context."""
    limit, context = at_hand.model.max_position_embeddings, keys["rollout.max_context_tokens"]
    context = limit if context == "auto" else context
    allowed, prompt = min(context, limit), keys["rollout.max_prompt_tokens"] or context
    prompt = prompt if prompt < allowed else max(1, min(prompt * allowed // context, allowed // 2))
    return {
        "rollout.max_context_tokens": allowed,
        "rollout.max_prompt_tokens": prompt,
        "rollout.max_new_tokens": min(keys["rollout.max_new_tokens"], allowed - prompt),
        **(_ON_A_CPU if at_hand.accelerators is None else _fitted_layout(keys, at_hand)),
    }


_ON_A_CPU = {
    "model.dtype": "float32",
    "cluster.devices": "auto",
    "rollout.tensor_parallel": 1,
    **{f"trainer.{kind}_parallel": 1 for kind in ("tensor", "pipeline", "expert")},
}


def _fitted_layout(keys: Keys, at_hand: AtHand) -> Keys:
    model, wanted, present = at_hand.model, keys["cluster.devices"], at_hand.accelerators or 1
    devices = present if wanted == "auto" else min(present, wanted)
    splittable = math.gcd(devices, model.num_key_value_heads, model.intermediate_size)
    tensor = math.gcd(keys["trainer.tensor_parallel"], splittable)
    pipeline = math.gcd(
        keys["trainer.pipeline_parallel"], model.num_hidden_layers, devices // tensor
    )
    experts = getattr(model, "num_experts", 1)
    heads = model.num_attention_heads
    return {
        "cluster.devices": devices,
        "trainer.tensor_parallel": tensor,
        "trainer.pipeline_parallel": pipeline,
        "trainer.expert_parallel": math.gcd(
            keys["trainer.expert_parallel"], experts, devices // pipeline
        ),
        "rollout.tensor_parallel": math.gcd(keys["rollout.tensor_parallel"], devices, heads),
    }


class _File:
    """Their keys by dotted name. It notes which were read, so that none is dropped silently."""

    def __init__(self, tree: dict[str, Any], own_keys: Keys, folder: Path) -> None:
        self.folder = folder
        self._own_keys = own_keys
        self._substitutions: list[str] = []
        self._values: dict[str, Any] = {}
        for name, value in tree.items():
            is_section = name in ("mindspeed_rl", "verl") and isinstance(value, dict)
            own = {f"{name}.{key}": v for key, v in value.items()} if is_section else {name: value}
            self._values |= {str(key): v for key, v in own.items() if v is not None}
        self._read: set[str] = set()

    def warnings(self) -> list[str]:
        unread = ", ".join(name for name in self._values if name not in self._read)
        return self._substitutions + [f"these keys have no effect here: {unread}"] * bool(unread)

    def effective(self, own_key: str, translated: Any) -> Any:
        """A bad value of the user's is left for the schema to name."""
        value = self._own_keys.get(own_key)
        return value if value and type(value) is type(translated) else translated

    def sets(self, own_key: str) -> bool:
        return bool(self._own_keys.get(own_key))

    def accept(self, *names: str) -> None:
        self._read.update(names)

    def text(self, name: str, default: Any = ...) -> Any:
        return self._get(name, default, "text", str)

    def flag(self, name: str) -> bool:
        return self._get(name, False, "true or false", bool)

    def number(self, name: str, default: float) -> float:
        return self._get(name, default, "a number", int, float)

    def whole(self, name: str, default: Any = ..., least: int = 1) -> int:
        value = self._get(name, default, "a whole number", int)
        if name in self._values and value < least:
            raise UserError(f"{name} should be at least {least}, not {value}")
        return value

    def choice(self, name: str, meanings: dict[str, Any], fallback: str | None = None) -> Any:
        """The first is the default. Any other value gets the `fallback` and a warning, or fails."""
        value = self.text(name, next(iter(meanings)))
        if value not in meanings and not fallback:
            raise UserError(f"{name} should be {' or '.join(meanings)}, not {value!r}")
        if value not in meanings:
            self._substitutions.append(f"{name}: {value} is not supported, so {fallback} is used")
        return meanings.get(value, fallback)

    def _get(self, name: str, default: Any, kind: str, *types: type) -> Any:
        self._read.add(name)
        if name not in self._values and default is ...:
            raise UserError(f"{name} is required")
        if name in self._values and type(self._values[name]) not in types:
            raise UserError(f"{name} should be {kind}, not {self._values[name]!r}")
        return self._values.get(name, default)


def _seven_keys(file: _File) -> Keys:
    return {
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


def _checkpoints(file: _File, section: str) -> Keys:
    return {
        "model.mcore_weights": file.text(f"{section}load_params_path"),
        "run.dir": file.text(f"{section}save_params_path"),
        "run.export_mcore": True,
    }


def _second_generation(file: _File) -> Keys:
    backend = file.choice("train_backend", {"mindspeed_rl": _mindspeed, "verl": _verl})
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


def _shared(file: _File) -> Keys:
    clip, nodes = file.number("clip_ratio", 0.2), file.whole("num_node", 1)
    return {
        "model.dtype": file.choice("dtype", {"bfloat16": "bfloat16"}, fallback="bfloat16"),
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


def _trackers(file: _File) -> Keys:
    if not file.flag("use_tensorboard") and not file.sets("trackers.use"):
        return {}
    return {
        "trackers.use": "tensorboard",
        "trackers.project": file.text("verl.project_name", "agentic_rl"),
        "trackers.run_name": file.text("verl.experiment_name", None),
    }


def _mindspeed(file: _File, group_size: int) -> Keys:
    tasks = file.effective(
        "rollout.tasks_per_step", file.whole("mindspeed_rl.global_batch_size", 16)
    )
    episodes_an_update = file.whole("mindspeed_rl.mini_batch_size", 16)
    method = file.choice("mindspeed_rl.adv_estimator", {"group_norm": "grpo", "gae": "ppo"})
    return {
        **_checkpoints(file, "mindspeed_rl."),
        "data.train": file.text("mindspeed_rl.data_path"),
        "data.eval": file.text("mindspeed_rl.test_data_path", None),
        "data.view": "strings",
        "algorithm.name": method,
        "algorithm.kl_coef": file.number("kl_coef", 0.05),
        "algorithm.kl_estimator": file.choice("kl_penalty", _KL_ESTIMATORS, fallback="k3"),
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


def _verl(file: _File, group_size: int) -> Keys:
    tasks = file.effective("rollout.tasks_per_step", file.whole("verl.train_batch_size", 8))
    train = file.text("verl.train_files")
    tasks_an_update = file.whole("verl.ppo_mini_batch_size", 16)
    if not (steps := file.whole("verl.total_training_steps", None)):
        folder = Path(file.effective(f"data.{origin_key('train')}", str(file.folder)))
        rows = len(read_tasks(Path(existing(file.effective("data.train", train), folder))))
        steps = file.whole("verl.total_epochs", 2) * max(1, rows // tasks)
    return {
        **(_verl_kl(file) if file.flag("verl.use_kl_loss") else {}),
        "data.train": train,
        "data.eval": file.text("verl.val_files"),
        "data.view": "verl",
        "algorithm.name": file.choice("verl.adv_estimator", {"grpo": "grpo", "gae": "ppo"}),
        "algorithm.aggregation": file.text("verl.loss_agg_mode", "token-mean"),
        "algorithm.updates_per_batch": math.ceil(tasks / tasks_an_update),
        "algorithm.epochs_per_batch": file.whole("verl.ppo_epochs", 1),
        "rollout.tasks_per_step": tasks,
        "rollout.max_new_tokens": file.whole("verl.max_response_length", 2048),
        "trainer.max_grad_norm": file.number("verl.grad_clip", 1),
        "trainer.lr_schedule": file.text("verl.warmup_style", "constant"),
        "trainer.min_lr": file.number("verl.min_lr_ratio", 0)
        * file.effective("trainer.lr", file.number("lr", 1e-6)),
        "run.steps": steps,
        "run.save_every": max(0, file.whole("verl.save_freq", 1000, least=-1)),
        "run.eval_every": max(0, file.whole("verl.test_freq", -1, least=-1)),
    }


def _verl_kl(file: _File) -> Keys:
    estimators = {"low_var_kl": "k3"} | _KL_ESTIMATORS
    return {
        "algorithm.kl_coef": file.number("verl.kl_loss_coef", 0.001),
        "algorithm.kl_estimator": file.choice("verl.kl_loss_type", estimators, fallback="k3"),
    }
