"""Which of SGLang 0.5.23's arguments `rollout.engine_options` may set, and why not the rest."""

from agentic_rl.samplers.options import EngineOptions

_TUNABLE = {
    int: """
        max_running_requests chunked_prefill_size max_prefill_tokens prefill_max_requests page_size
        max_total_tokens stream_interval cuda_graph_max_bs_decode triton_attention_num_kv_splits
        weight_loader_prefetch_num_threads decode_log_interval
    """,
    float: "schedule_conservativeness",
    bool: """
        disable_overlap_schedule disable_cuda_graph_padding disable_prefill_cuda_graph
        disable_custom_all_reduce disable_flashinfer_autotune enable_p2p_check
        weight_loader_disable_mmap weight_loader_prefetch_checkpoints
    """,
    str: """
        attention_backend prefill_attention_backend decode_attention_backend radix_eviction_policy
        log_level
    """,
    list: "cuda_graph_bs_decode",
}
_REFUSED = {
    "model.path sets it": "model_path tokenizer_path revision download_dir",
    "model.dtype sets it": "dtype",
    "run.seed sets the seed of every request": "random_seed enable_deterministic_inference",
    "rollout.max_context_tokens sets it": "context_length allow_auto_truncate",
    "rollout.memory_fraction sets it": "mem_fraction_static",
    "rollout.capture_graphs sets it": "disable_cuda_graph disable_decode_cuda_graph",
    "rollout.share_prefixes sets it": "disable_radix_cache",
    "rollout.tensor_parallel sets it": "tp_size",
    "an SGLang sampler is split only by rollout.tensor_parallel and rollout.replicas": """
        *dp_* ep_* *cp_* pp_* moe_a2a_backend
    """,
    "the run places SGLang's processes itself, and they listen on no address of their own": """
        device host *port dist_init_addr nnodes node_rank *gpu_id* use_ray disaggregation_*
    """,
    "run.stall_timeout_s says how long a sampler may stand still": "*timeout*",
    "it would open connections that the run does not control": """
        kv_events_config otlp_* enable_trace *metrics* *endpoint remote_instance_* *hicache*
        enable_hierarchical_cache
    """,
    "quantized weights give other log-probs than the trainer's, and cannot be synced": "*quant*",
    "a cache of another type gives other log-probs than the trainer's": "kv_cache_dtype",
    "speculative decoding bypasses our log-probs, and a draft model gets no weight sync": "spec*",
    "the run draws the tokens and takes their log-probs itself": """
        sampling_* *sampling_params grammar_backend *logit_processor *watermark* rl_on_policy_target
    """,
    "the sampler would compute another model than the trainer does": """
        json_model_override_args model_impl trust_remote_code is_embedding
    """,
    "the sampler gets whole weights, with any adapter merged; see trainer.lora_rank": "*lora*",
    "a weight sync replaces the weights in place, and this would move or rearrange them": """
        load_format model_loader_extra_config moe_runner_backend *eplb* weight_cache_*
    """,
    "cluster.placement and rollout.sleep_level say how memory leaves the device": """
        enable_memory_saver *cpu_backup *offload*
    """,
}
OPTIONS = EngineOptions(
    {name: kind for kind, names in _TUNABLE.items() for name in names.split()},
    _REFUSED,
    "not among SGLang 0.5.23's options that are known to keep log-probs exact",
)
