"""verl's `key=value` words or YAML, translated to our keys with verl's own defaults."""

import math
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agentic_rl.compat.foreign_config import (
    KL_ESTIMATORS,
    NO_TIMEOUT_S,
    VERL_DUAL_CLIP,
    Keys,
    RowCounter,
)
from agentic_rl.compat.verl.keys import (
    ACTOR,
    BUFFERS,
    CORRECTION,
    MEGATRON,
    MEGATRON_SIZES,
    MODEL,
    OPTIM,
    RENAMED,
    ROLLOUT,
)
from agentic_rl.compat.verl.reading import OURS, VerlJob
from agentic_rl.errors import UserError

SHARED_SECTIONS = ("data", "algorithm", "trainer", "critic", "reward_model")
SECTIONS_NAMED_AS_OUR_KEYS = ("data.sampler",)
_METHODS = {
    "gae": "ppo",
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "gpg": "cross_entropy"}
_ESTIMATORS = KL_ESTIMATORS | {name: name for name in KL_ESTIMATORS.values()}
_TRACKERS = ("tensorboard", "swanlab", "wandb", "mlflow")
_ENDLESS_DRAWS, _ALL_CHECKPOINTS = 100, 10**6


def translate(
    tree: dict[str, Any], own_keys: Keys, rows_of: RowCounter, our_names: Iterable[str]
) -> tuple[Keys, list[str]]:
    """Our keys and the warnings. Some follow from `own_keys`, which the user set in our terms."""
    job = VerlJob(tree, own_keys, rows_of)
    if found := list(job.problems(our_names)):
        lines = found if len(found) == 1 else [f"{len(found)} problems:", *found]
        raise UserError("\n  ".join(lines))
    for name, (own, default) in RENAMED.items():
        job.put({own: job.value(name, default)})
    # Each part may build on those before it.
    for part in (_data, _reward, _sampling, _method, _loss, _kl, _layout, _optimizer, _run):
        job.put(part(job))
    job.put(_redrawing(job) | _overlong(job) | _correction(job) | _lora(job))
    job.put(_critic(job) | _reward_model(job))
    return job.keys, job.warnings()


def _data(job: VerlJob) -> Keys:
    held_out = job.whole("data.val_max_samples", -1, least=-1)
    keys = {
        "model.path": job.text(f"{MODEL}path", None),
        "data.train": job.texts("data.train_files"),
        "data.eval": job.texts("data.val_files"),
        "data.max_eval_tasks": held_out if held_out > 0 else None,
    }
    for name in (f"{MODEL}path", "data.train_files"):
        if not (keys[OURS[name]] or job.sets(OURS[name])):
            raise UserError(f"{name} is required")
    is_cut = job.text("data.truncation", "error") != "error"
    if not job.flag("data.filter_overlong_prompts") and is_cut:
        job.substitutions.append("data.truncation: a prompt that is too long is left out, not cut")
    return keys


def _reward(job: VerlJob) -> Keys:
    keys = {"agent.timeout_s": NO_TIMEOUT_S}
    if job.sets("agent.path"):
        return keys
    if (manager := _manager(job))[1] not in ("naive", "dapo", "prime"):
        job.refuse(manager[0], "the reward function is called for one reply at a time")
    source = job.text("custom_reward_function.path", None)
    if job.flag("reward_model.enable"):
        if source:
            why = "with reward_model.enable, it would call the model or be replaced by it"
            job.refuse("custom_reward_function.path", f"{why}, and here the two scores are added")
        return keys | {"agent.path": "agentic_rl.compat.verl.no_score:compute_score"}
    if source:
        if source.startswith("pkg://"):
            source = source.removeprefix("pkg://").replace("/", ".")
        name = job.text("custom_reward_function.name", "compute_score")
        return keys | {"agent.path": f"{source.removeprefix('file://')}:{name}"}
    # Any folder named verl has a spec, but only a package has an origin.
    if not (getattr(find_spec("verl"), "origin", None) or Path("verl/__init__.py").is_file()):
        raise UserError(
            "verl's graders for each data_source need the verl package, which was not found. Set "
            "custom_reward_function.path to a file with a compute_score function; verl's own "
            "reward_score/gsm8k.py is one"
        )
    return keys | {"agent.path": "verl.utils.reward_score:default_compute_score"}


def _reward_model(job: VerlJob) -> Keys:
    if not job.flag("reward_model.enable"):
        return {}
    size = job.whole("reward_model.rollout.tensor_model_parallel_size", 1)
    keys = {
        "reward_model.path": job["reward_model.path"] or job.text("reward_model.model.path"),
        "reward_model.tensor_parallel": size,
    }
    if job.flag("reward_model.enable_resource_pool"):
        devices = job.whole("reward_model.n_gpus_per_node", 8) * job.whole("reward_model.nnodes")
        keys["reward_model.replicas"] = max(1, devices // size)
        if others := job.keys.get("cluster.devices"):  # verl's count leaves this pool out
            keys["cluster.devices"] = others + devices
    return keys


def _manager(job: VerlJob) -> tuple[str, str]:
    """The key that names the reward manager, and that name."""
    older = job.text("reward_model.reward_manager", "naive")
    newer = job.text("reward_manager.name", older)
    return "reward_model.reward_manager" if newer == older else "reward_manager.name", newer


def _sampling(job: VerlJob) -> Keys:
    for name in (f"{ROLLOUT}prompt_length", f"{ROLLOUT}response_length"):
        job.put({OURS[name]: job.whole(name, None)})
    length = job["rollout.max_prompt_tokens"] + job["rollout.max_new_tokens"]
    top_k = max(0, job.whole(f"{ROLLOUT}top_k", -1, least=-1))
    temperature = job.number(f"{ROLLOUT}val_kwargs.temperature", 0)
    own = job.number(f"{ROLLOUT}val_kwargs.top_p", 1), job.value(f"{ROLLOUT}val_kwargs.top_k", -1)
    if temperature and (own[0], max(0, own[1])) != (job["rollout.top_p"] or 1, top_k):
        job.substitutions.append(
            f"{ROLLOUT}val_kwargs: evaluations use training's top_p and top_k, so their scores "
            "may differ from verl's"
        )
    return {
        "rollout.max_context_tokens": min(length, job.whole(f"{ROLLOUT}max_model_len", length)),
        "rollout.top_k": top_k or None,
        "rollout.eval_temperature": temperature if job["data.eval"] else None,
    }


def _method(job: VerlJob) -> Keys:
    tasks = job.whole("data.train_batch_size", 1024)
    if not job.flag("algorithm.filter_groups.enable"):  # then verl trains on all that it draws
        tasks = job.whole("data.gen_batch_size", tasks)
    name = job.pick("algorithm.adv_estimator", _METHODS)
    if job.value("critic.enable", name == "ppo") != (name == "ppo"):
        job.refuse("critic.enable", "gae has a critic, and no other estimator does")
    job.put({"rollout.tasks_per_step": tasks})
    keys = {
        "algorithm.name": name,
        "algorithm.updates_per_batch": _updates(job, f"{ACTOR}ppo_mini_batch_size"),
    }
    if name == "grpo":
        keys["algorithm.divide_by_std"] = job.value("algorithm.norm_adv_by_std_in_grpo", bool)
    return keys


def _updates(job: VerlJob, name: str) -> int:
    """verl's mini-batches count prompts, as its batches do."""
    prompts = job.whole(name, job.whole(f"{ACTOR}ppo_mini_batch_size", 256))
    return math.ceil(job["rollout.tasks_per_step"] / prompts)


def _loss(job: VerlJob) -> Keys:
    mode = f"{ACTOR}policy_loss.loss_mode"
    loss = job.pick(mode, _LOSSES) if mode in job.given or job.sets("algorithm.loss") else None
    keys = {"algorithm.loss": loss}
    for side in ("low", "high"):
        name = f"{ACTOR}clip_ratio_{side}"
        # Each side has a default of its own, so clip_ratio counts only where one is set to null.
        clip = job.value(
            name if job.given.get(name, 0) is not None else f"{ACTOR}clip_ratio", float
        )
        keys[f"algorithm.clip_{side}"] = clip and (min(clip, 1) if side == "low" else clip)
    if loss == "gspo":  # verl's takes no notice of loss_agg_mode
        keys["algorithm.aggregation"] = "seq-mean-token-mean"
    updates = job["algorithm.updates_per_batch"] * job["algorithm.epochs_per_batch"]
    if (loss or job["algorithm.name"]) not in ("gspo", "cispo", "cross_entropy") and updates > 1:
        keys["algorithm.dual_clip"] = job.number(f"{ACTOR}clip_ratio_c", VERL_DUAL_CLIP)
    return keys


def _kl(job: VerlJob) -> Keys:
    in_loss = job.flag(f"{ACTOR}use_kl_loss") and job.number(f"{ACTOR}kl_loss_coef", 0.001)
    in_reward = job.flag("algorithm.use_kl_in_reward") and job.number(
        "algorithm.kl_ctrl.kl_coef", 0.001
    )
    if in_loss and in_reward:
        job.refuse("algorithm.use_kl_in_reward", f"a run has one KL, and {ACTOR}use_kl_loss is on")
    if in_loss and not (in_reward and job["algorithm.kl_in"] == "reward"):
        estimator = job.pick(f"{ACTOR}kl_loss_type", {"low_var_kl": "k3"} | _ESTIMATORS)
        keys = {"kl_coef": in_loss, "kl_in": "loss", "kl_estimator": estimator}
    elif in_reward:
        estimator = job.pick("algorithm.kl_penalty", _ESTIMATORS)
        keys = {"kl_coef": in_reward, "kl_in": "reward", "kl_estimator": estimator}
        if job.pick("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True}):
            keys["kl_target"] = job.number("algorithm.kl_ctrl.target_kl", 0.1)
            keys["kl_horizon"] = job.whole("algorithm.kl_ctrl.horizon", 10_000)
    else:
        keys = {}
    return {f"algorithm.{name}": value for name, value in keys.items()}


def _is_megatron(job: VerlJob) -> bool:
    """verl's scripts choose it by the name of a config, which only its own keys give away."""
    has_its_keys = any(name.startswith(MEGATRON) for name in job.given)
    return job.text(f"{ACTOR}strategy", "megatron" if has_its_keys else "fsdp") == "megatron"


def _layout(job: VerlJob) -> Keys:
    # Like FSDP in verl, `hf` takes any model and shards it over all the devices.
    backend = job.pick(f"{ACTOR}strategy", {"fsdp": "hf", "fsdp2": "hf", "megatron": "megatron"})
    job.put({"trainer.backend": "megatron" if _is_megatron(job) else backend})
    nodes = job.whole("trainer.nnodes", 1)
    each = job.whole("trainer.n_gpus_per_node", 8 if nodes > 1 else None)
    keys = {
        "cluster.devices": each and each * nodes,
        "cluster.address": "auto" if nodes > 1 else None,
        "rollout.expert_parallel": job.whole(f"{ROLLOUT}expert_parallel_size", None),
    }
    if job["trainer.backend"] == "megatron":
        keys |= {own: job.whole(name, None) for name, own in MEGATRON_SIZES.items()}
        keys["trainer.sequence_parallel"] = job.value(f"{MEGATRON}sequence_parallel", bool)
        on_host = f"{OPTIM}override_optimizer_config.optimizer_cpu_offload"
        keys["trainer.adam_on_host"] = job.value(on_host, bool)
    return keys


def _lora(job: VerlJob) -> Keys:
    if not (rank := job.whole(f"{MODEL}lora_rank", 0, least=0)):
        return {}
    targets = job.texts(f"{MODEL}target_modules") or "all-linear"
    if isinstance(targets, str) and targets != "all-linear":
        job.refuse(f"{MODEL}target_modules", "it must be all-linear or a list of names")
    return {
        "trainer.lora_rank": rank,
        "trainer.lora_alpha": job.whole(f"{MODEL}lora_alpha", 16),
        "trainer.lora_targets": targets if isinstance(targets, list) else None,
    }


def _optimizer(job: VerlJob) -> Keys:
    schedules = {"constant": "constant", "cosine": "cosine"}
    if _is_megatron(job):
        schedule = job.pick(f"{OPTIM}lr_decay_style", schedules | {"linear": "linear"})
        least, norm = job.number(f"{OPTIM}min_lr", 0), job.number(f"{OPTIM}clip_grad", 1)
    else:
        older = job.given.get(f"{OPTIM}warmup_style")
        schedule = job.pick(OPTIM + ("warmup_style" if older else "lr_scheduler_type"), schedules)
        least = job.number(f"{OPTIM}min_lr_ratio", 0) * job["trainer.lr"]
        norm = job.number(f"{ACTOR}grad_clip", 1)
    return {
        "trainer.lr_schedule": schedule,
        "trainer.min_lr": least,
        "trainer.max_grad_norm": norm,
        "trainer.warmup_steps": _warmup(job),
    }


def _warmup(job: VerlJob) -> int | None:
    steps = job.whole(f"{OPTIM}lr_warmup_steps", -1, least=-1)
    if steps > 0 or (steps == 0 and not _is_megatron(job)):
        return steps
    if not (ratio := job.number(f"{OPTIM}lr_warmup_steps_ratio", 0)):
        return None
    if type(total := job["run.steps"]) is not int:
        batches = job.rows_of(job["data.train"]) // (job["rollout.tasks_per_step"] or 1)
        total = job["run.epochs"] * batches
    return int(ratio * total)


def _run(job: VerlJob) -> Keys:
    project = job.text("trainer.project_name", "verl_examples")
    experiment = job.text("trainer.experiment_name", "gsm8k")
    loggers = job.texts("trainer.logger") or []
    names = [loggers] if isinstance(loggers, str) else loggers
    if any(name not in (*_TRACKERS, "console", "file") for name in names):
        job.refuse("trainer.logger", f"the trackers are {', '.join(_TRACKERS)}")
    job.put({"trackers.use": [name for name in names if name in _TRACKERS]})
    evaluates = max(0, job.whole("trainer.test_freq", -1, least=-1))
    if job["trackers.use"]:
        job.put({"trackers.project": project, "trackers.run_name": experiment})
    return {
        "run.dir": job.text("trainer.default_local_dir", f"checkpoints/{project}/{experiment}"),
        "run.save_every": max(0, job.whole("trainer.save_freq", -1, least=-1)),
        "run.eval_every": evaluates if job["data.eval"] else None,
        "run.keep_checkpoints": job.whole("trainer.max_actor_ckpt_to_keep", _ALL_CHECKPOINTS),
    }


def _redrawing(job: VerlJob) -> Keys:
    if not job.flag("algorithm.filter_groups.enable"):
        return {}
    # Ours compares scores before any penalty. verl's `acc` is the score in another scale.
    metrics = ["score", "acc"]
    if not _overlong(job):
        metrics += ["seq_reward"] + ["seq_final_reward"] * (job["algorithm.kl_in"] != "reward")
    job.pick("algorithm.filter_groups.metric", dict.fromkeys(metrics))
    tasks = job.whole("data.train_batch_size", 1024)
    batches = job.value("algorithm.filter_groups.max_num_gen_batches", 0)
    draws = math.ceil(batches * job.whole("data.gen_batch_size", tasks) / tasks)
    # With 1, groups without a signal would not even be dropped.
    return {"algorithm.max_draws": max(2, draws) if draws > 0 else _ENDLESS_DRAWS}


def _overlong(job: VerlJob) -> Keys:
    is_used = _manager(job)[1] == "dapo"  # no other manager reads these keys
    buffer = next((b for b in BUFFERS if is_used and job.flag(f"{b}enable")), None)
    if not buffer or not (factor := job.number(f"{buffer}penalty_factor", 0)):
        return {}
    if factor != 1:
        job.refuse(f"{buffer}penalty_factor", "the penalty here grows to 1")
    longest, name = job["rollout.max_new_tokens"], "reward_model.reward_kwargs.max_resp_len"
    if job.whole(name, longest) != longest:
        job.refuse(name, f"the penalty ends at the longest reply, of {longest} tokens")
    if (tokens := job.whole(f"{buffer}len")) > longest:
        job.refuse(f"{buffer}len", f"the longest reply has {longest} tokens")
    return {"algorithm.overlong_share": tokens / longest}


def _correction(job: VerlJob) -> Keys:
    if not job.text(name := f"{CORRECTION}rollout_is", None):
        return {"correction.bfloat16": False}
    return {
        "correction.mode": "truncate",
        "correction.level": job.pick(name, {"token": "token", "sequence": "sequence"}),
        "correction.high": job.number(f"{CORRECTION}rollout_is_threshold", 2),
    }


def _critic(job: VerlJob) -> Keys:
    warmup = job.whole("trainer.critic_warmup", 0, least=0)
    if job["algorithm.name"] != "ppo":
        if warmup > 1:
            job.refuse("trainer.critic_warmup", "only gae has a critic")
        return {}
    aggregation = job["algorithm.aggregation"] or "token-mean"
    clip = "critic.optim.clip_grad" if _is_megatron(job) else "critic.grad_clip"
    for name, default, used in (
        ("critic.model.path", job["model.path"], job["model.path"]),
        ("critic.model.lora_rank", 0, job["trainer.lora_rank"] or 0),
        ("critic.optim.weight_decay", 0.01, job["trainer.weight_decay"]),
        ("critic.optim.betas", [0.9, 0.999], job["trainer.adam_betas"]),
        (clip, 1.0, job["trainer.max_grad_norm"]),
        ("critic.loss_agg_mode", aggregation, "token-mean"),
    ):
        if (value := job.value(name, default)) != used:
            if name in job.given:
                job.refuse(name, f"the critic here has {used}")
            job.substitutions.append(f"{name} is {used} here, where verl's would be {value}")
    lam = job.number("algorithm.lam", 1)
    return {
        "algorithm.gae_lambda": lam,
        "critic.gae_lambda": lam,
        "critic.lr": job.number("critic.optim.lr", 1e-5),
        "critic.value_clip": job.number("critic.cliprange_value", 0.5),
        "critic.updates_per_batch": _updates(job, "critic.ppo_mini_batch_size"),
        "critic.epochs_per_batch": job.whole(
            "critic.ppo_epochs", job["algorithm.epochs_per_batch"]
        ),
        "critic.warmup_steps": max(0, warmup - 1),  # verl's policy learns from that step on
    }
