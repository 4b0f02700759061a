"""verl's keys, each in one of four tables. In a name, `*` matches anything."""

from typing import Any

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}." for part in ("actor", "model", "rollout"))
OPTIM, MEGATRON = f"{ACTOR}optim.", f"{ACTOR}megatron."
CORRECTION = "algorithm.rollout_correction."
BUFFERS = ("reward_model.overlong_buffer.", "reward_model.reward_kwargs.overlong_buffer_cfg.")


def _under(prefix: str, **values: Any) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


# Ours takes the value as it is. With it stands verl's default, or the value's type where our own
# default serves.
RENAMED: dict[str, tuple[str, Any]] = {
    "data.prompt_key": ("data.prompt_column", "prompt"),
    "data.max_prompt_length": ("rollout.max_prompt_tokens", 512),
    "data.max_response_length": ("rollout.max_new_tokens", 512),
    "data.apply_chat_template_kwargs": ("model.chat_template_kwargs", dict),
    "data.seed": ("run.seed", int),
    "custom_reward_function.reward_kwargs": ("agent.options", dict),
    f"{ACTOR}entropy_coeff": ("algorithm.entropy_coef", float),
    f"{ACTOR}loss_agg_mode": ("algorithm.aggregation", str),
    f"{ACTOR}ppo_epochs": ("algorithm.epochs_per_batch", 1),
    f"{OPTIM}lr": ("trainer.lr", 1e-6),
    f"{OPTIM}weight_decay": ("trainer.weight_decay", 0.01),
    f"{OPTIM}betas": ("trainer.adam_betas", [0.9, 0.999]),
    f"{ROLLOUT}n": ("rollout.group_size", 1),
    f"{ROLLOUT}temperature": ("rollout.temperature", float),
    f"{ROLLOUT}top_p": ("rollout.top_p", float),
    f"{ROLLOUT}tensor_model_parallel_size": ("rollout.tensor_parallel", int),
    f"{ROLLOUT}val_kwargs.n": ("rollout.eval_samples", int),
    "trainer.total_epochs": ("run.epochs", 30),
    "trainer.total_training_steps": ("run.steps", int),
}
MEGATRON_SIZES = _under(
    MEGATRON,
    tensor_model_parallel_size="trainer.tensor_parallel",
    pipeline_model_parallel_size="trainer.pipeline_parallel",
    virtual_pipeline_model_parallel_size="trainer.virtual_pipeline_parallel",
    context_parallel_size="trainer.context_parallel",
    expert_model_parallel_size="trainer.expert_parallel",
)

# Ours is worked out from these, unless the other keys leave them idle in verl too.
DERIVED: dict[str, str] = {
    **MEGATRON_SIZES,
    **_under(
        "data.",
        train_files="data.train",
        val_files="data.eval",
        val_max_samples="data.max_eval_tasks",
        train_batch_size="rollout.tasks_per_step",
        gen_batch_size="algorithm.max_draws",
        filter_overlong_prompts="rollout.max_prompt_tokens",
        truncation="rollout.max_prompt_tokens",
    ),
    **_under(
        MODEL,
        path="model.path",
        lora_rank="trainer.lora_rank",
        lora_alpha="trainer.lora_alpha",
        target_modules="trainer.lora_targets",
    ),
    f"{MODEL}override_config.*max_position_embeddings": "rollout.max_context_tokens",
    **_under(
        ACTOR,
        strategy="trainer.backend",
        ppo_mini_batch_size="algorithm.updates_per_batch",
        clip_ratio="algorithm.clip_low",
        clip_ratio_low="algorithm.clip_low",
        clip_ratio_high="algorithm.clip_high",
        clip_ratio_c="algorithm.dual_clip",
        use_kl_loss="algorithm.kl_in",
        kl_loss_coef="algorithm.kl_coef",
        kl_loss_type="algorithm.kl_estimator",
        grad_clip="trainer.max_grad_norm",
    ),
    f"{ACTOR}policy_loss.loss_mode": "algorithm.loss",
    f"{MEGATRON}sequence_parallel": "trainer.sequence_parallel",
    **_under(
        OPTIM,
        clip_grad="trainer.max_grad_norm",
        lr_warmup_steps="trainer.warmup_steps",
        lr_warmup_steps_ratio="trainer.warmup_steps",
        lr_scheduler_type="trainer.lr_schedule",
        warmup_style="trainer.lr_schedule",
        lr_decay_style="trainer.lr_schedule",
        min_lr="trainer.min_lr",
        min_lr_ratio="trainer.min_lr",
    ),
    **_under(
        ROLLOUT,
        top_k="rollout.top_k",
        max_model_len="rollout.max_context_tokens",
        prompt_length="rollout.max_prompt_tokens",
        response_length="rollout.max_new_tokens",
    ),
    **_under(
        f"{ROLLOUT}val_kwargs.",
        temperature="rollout.eval_temperature",
        top_p="rollout.top_p",
        top_k="rollout.top_k",
    ),
    **_under(
        "algorithm.",
        adv_estimator="algorithm.name",
        lam="algorithm.gae_lambda",
        norm_adv_by_std_in_grpo="algorithm.divide_by_std",
        use_kl_in_reward="algorithm.kl_in",
        kl_penalty="algorithm.kl_estimator",
    ),
    **_under(
        "algorithm.kl_ctrl.",
        kl_coef="algorithm.kl_coef",
        type="algorithm.kl_target",
        target_kl="algorithm.kl_target",
        horizon="algorithm.kl_horizon",
    ),
    **{
        f"algorithm.filter_groups.{name}": "algorithm.max_draws"
        for name in ("enable", "metric", "max_num_gen_batches")
    },
    **_under(CORRECTION, rollout_is="correction.level", rollout_is_threshold="correction.high"),
    **{
        buffer + name: "algorithm.overlong_share"
        for buffer in BUFFERS
        for name in ("enable", "len", "penalty_factor")
    },
    "reward_model.reward_kwargs.max_resp_len": "rollout.max_new_tokens",
    **_under(
        "reward_model.",
        reward_manager="agent.path",
        enable="reward_model.path",
        enable_resource_pool="reward_model.replicas",
        n_gpus_per_node="reward_model.replicas",
        nnodes="reward_model.replicas",
    ),
    f"{ROLLOUT}expert_parallel_size": "rollout.expert_parallel",
    "reward_model.model.path": "reward_model.path",
    "reward_model.rollout.tensor_model_parallel_size": "reward_model.tensor_parallel",
    "reward_manager.name": "agent.path",
    **_under("custom_reward_function.", path="agent.path", name="agent.path"),
    **_under(
        "critic.",
        enable="algorithm.name",
        ppo_mini_batch_size="critic.updates_per_batch",
        ppo_epochs="critic.epochs_per_batch",
        cliprange_value="critic.value_clip",
        grad_clip="trainer.max_grad_norm",
        loss_agg_mode="algorithm.aggregation",
    ),
    **_under(
        "critic.optim.",
        lr="critic.lr",
        weight_decay="trainer.weight_decay",
        betas="trainer.adam_betas",
        clip_grad="trainer.max_grad_norm",
    ),
    **_under("critic.model.", path="model.path", lora_rank="trainer.lora_rank"),
    **_under(
        "trainer.",
        critic_warmup="critic.warmup_steps",
        n_gpus_per_node="cluster.devices",
        nnodes="cluster.devices",
        default_local_dir="run.dir",
        save_freq="run.save_every",
        test_freq="run.eval_every",
        max_actor_ckpt_to_keep="run.keep_checkpoints",
        logger="trackers.use",
        project_name="trackers.project",
        experiment_name="trackers.run_name",
    ),
}

# Any value but these, or null, changes what is learned in a way that cannot be translated. With
# them stands the nearest key of ours, if there is one.
LIMITED: dict[str, tuple[tuple[Any, ...], str | None]] = {
    "data.reward_fn_key": (("data_source",), "agent.path"),
    "data.train_max_samples": ((-1,), "run.steps"),
    "data.image_key": (("images",), "agent.path"),
    "data.video_key": (("videos",), None),
    "data.tokenizer": ((), "model.path"),
    "data.tool_config_path": ((), "agent.path"),
    "data.custom_cls.path": ((), "agent.path"),
    "data.datagen.path": ((), "data.train"),
    "data.sampler.class_path": ((), "data.sampler"),
    **_under(
        MODEL,
        hf_config_path=((), "model.path"),
        tokenizer_path=((), "model.path"),
        custom_chat_template=((), "model.chat_template"),
        external_lib=((), "model.families"),
        exclude_modules=((), "trainer.lora_targets"),
        lora_adapter_path=((), "model.path"),
    ),
    f"{MODEL}lora.rank": ((0,), "trainer.lora_rank"),
    f"{MODEL}mtp.enable": ((False,), None),
    f"{MODEL}override_config.*drop*": ((0,), None),
    "*.freeze_moe_router": ((False,), None),
    "actor_rollout_ref.ref.model.*": ((), None),
    **_under(
        ACTOR,
        loss_scale_factor=((), "algorithm.aggregation"),
        freeze_vision_tower=((False,), "model.vision"),
        shuffle=((False,), None),
    ),
    f"{ACTOR}router_replay.mode": (("disabled", "R3"), "trainer.replay_routes"),
    **_under(OPTIM, num_cycles=((0.5,), "trainer.lr_schedule"), lr_decay_steps=((), "run.steps")),
    "*.optim.optimizer": (("AdamW", "adam"), None),
    "*.optim.lr_warmup_init": ((0,), None),
    "*.optim.weight_decay_incr_style": (("constant",), "trainer.weight_decay"),
    "*.override_optimizer_config.*eps": ((1e-8,), "trainer.adam_eps"),
    "*_config.fp8*": ((), "model.dtype"),
    "*_config.moe_*_loss_coeff": ((0,), None),
    "*.use_dist_checkpointing": ((False,), "model.mcore_weights"),
    "*.load_weight": ((True,), "model.path"),
    **dict.fromkeys(
        (f"{MEGATRON}dtype", f"{ACTOR}fsdp_config.dtype", f"{ROLLOUT}dtype"),
        (("bfloat16",), "model.dtype"),
    ),
    **_under(
        ROLLOUT,
        do_sample=((True,), "rollout.temperature"),
        ignore_eos=((False,), "rollout.min_new_tokens"),
        repetition_penalty=((1,), None),
        over_sample_rate=((0,), None),
        quantization=((), "model.dtype"),
        skip_rollout=((False,), "rollout.replay"),
        enable_rollout_routing_replay=((False, True), None),
    ),
    f"{ROLLOUT}multi_turn.enable": ((False,), "agent.path"),
    f"{ROLLOUT}multi_turn.*_config_path": ((), "agent.path"),
    f"{ROLLOUT}agent.default_agent_loop": (("single_turn_agent",), "agent.path"),
    f"{ROLLOUT}agent.agent_loop_config_path": ((), "agent.path"),
    f"{ROLLOUT}agent.custom_async_server.path": ((), "rollout.backend"),
    "algorithm.use_pf_ppo": ((False,), None),
    **_under(
        CORRECTION,
        rollout_rs=((), "correction.veto"),
        rollout_token_veto_threshold=((), "correction.veto"),
        rollout_is_batch_normalize=((False,), None),
        bypass_mode=((False,), "correction.mode"),
    ),
    "critic.shuffle": ((False,), None),
    "critic.model.lora.rank": ((0,), "trainer.lora_rank"),
    "critic.optim.lr_warmup_steps*": ((-1, 0), "critic.lr"),
    **{
        f"critic.optim.{name}": (("constant",), "critic.lr")
        for name in ("lr_scheduler_type", "warmup_style", "lr_decay_style")
    },
    "reward_model.sandbox_fusion.url": ((), "agent.options"),
    "reward_model.reward_loop_source": (("register",), "agent.path"),
    "reward_manager.source": (("register",), "agent.path"),
    "trainer.resume_mode": (("auto",), "run.dir"),
    "trainer.default_hdfs_dir": ((), "run.dir"),
    "trainer.val_only": ((False,), "the command `agentic_rl eval`"),
}

# These tune verl's speed, memory or logs, or belong to something that `LIMITED` keeps off.
_IDLE = {
    "": "global_profiler.* ray_kwargs.* transfer_queue.* reward_manager.module.*",
    "*.": """profiler.* fsdp_config.* checkpoint.* router_replay.* *micro_batch_size*
        *max_token_len_per_gpu *use_dynamic_bsz ulysses_sequence_parallel_size nccl_timeout
        use_remove_padding use_fused_kernels use_torch_compile use_shm trust_remote_code rollout_n
        data_loader_seed enable_gradient_checkpointing enable_activation_offload tiled_mlp.*
        entropy_checkpointing entropy_from_logits_with_chunking lora.*""",
    "*.optim.": """optimizer_impl total_training_steps lr_wsd_decay_*
        use_checkpoint_opt_param_scheduler override_optimizer_config.*offload*
        override_optimizer_config.overlap_* override_optimizer_config.use_precision_aware_*""",
    "data.": """val_batch_size return_* dataloader_num_workers image_patch_size validation_shuffle
        filter_overlong_prompts_workers custom_cls.name sampler.class_name datagen.name""",
    "actor_rollout_ref.": "hybrid_engine ref.*",
    MODEL: "use_liger fused_kernel_options.* mtp.* override_config.*attn_implementation",
    ACTOR: """tau_pos tau_neg policy_loss.*_cov_* policy_loss.ppo_kl_coef calculate_entropy
        use_prefix_grouper *sum_pi_squared*""",
    MEGATRON: """*_offload expert_tensor_parallel_size use_distributed_optimizer seed *_mbridge
        dist_checkpointing_* override_ddp_config.* forward_only""",
    f"{MEGATRON}override_transformer_config.": """recompute_* *_fusion *pipeline* attention_backend
        use_flash_attn persist_layer_norm moe_enable_deepep moe_grouped_gemm moe_router_dtype
        moe_shared_expert_overlap moe_token_dispatcher_type""",
    ROLLOUT: """name mode gpu_memory_utilization enforce_eager cudagraph_capture_sizes
        free_cache_engine data_parallel_size pipeline_model_parallel_size
        max_num_batched_tokens max_num_seqs enable_chunked_prefill enable_prefix_caching
        logprobs_mode scheduling_policy load_format disable_log_stats multi_stage_wake_up
        engine_kwargs.* val_kwargs.do_sample multi_turn.* calculate_log_probs agent.num_workers
        agent.custom_async_server.name checkpoint_engine.* update_weights_bucket_megabytes trace.*
        skip_dump_dir skip_tokenizer_init prometheus.* quantization_config_file mtp.*
        layered_summon layer_name_map.*""",
    "algorithm.": "pf_ppo.*",
    CORRECTION: "rollout_rs_threshold* loss_type",
    "critic.": """strategy megatron.* optim.min_lr* optim.num_cycles optim.lr_decay_steps
        model.tokenizer_path model.external_lib model.lora_alpha model.target_modules""",
    "reward_model.": """model.* rollout.* megatron.* sandbox_fusion.* strategy max_length
        launch_reward_fn_async use_reward_loop num_workers reward_loop_* *overlong_buffer*.log""",
    "trainer.": """balance_batch log_val_generations rollout_data_dir validation_data_dir device
        esi_redundant_time resume_from_path val_before_train del_local_ckpt_after_load
        max_critic_ckpt_to_keep ray_wait_register_center_timeout use_legacy_worker_impl""",
}
IDLE = [prefix + name for prefix, names in _IDLE.items() for name in names.split()]
