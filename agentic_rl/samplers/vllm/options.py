"""Which of vLLM 0.23's engine arguments `rollout.engine_options` may set, and why not the rest."""

from collections.abc import Mapping
from typing import Any

from agentic_rl.samplers.options import EngineOptions

# By the kind of their value. A dotted name is a key of a mapping.
_TUNABLE = {
    int: """
        block_size max_num_seqs max_num_batched_tokens max_num_partial_prefills
        max_long_partial_prefills long_prefill_token_threshold max_cudagraph_capture_size
        optimization_level stream_interval mamba_block_size max_parallel_loading_workers
        safetensors_prefetch_num_threads safetensors_prefetch_block_size compilation_config.mode
        compilation_config.max_cudagraph_capture_size compilation_config.cudagraph_num_of_warmups
        attention_config.flash_attn_version
    """,
    bool: """
        enable_chunked_prefill async_scheduling scheduler_reserve_full_isl disable_cascade_attn
        disable_custom_all_reduce disable_hybrid_kv_cache_manager enable_flashinfer_autotune
        disable_nccl_for_dp_synchronization enable_ep_weight_filter numa_bind disable_log_stats
        cudagraph_metrics enable_layerwise_nvtx_tracing enable_logging_iteration_details
        use_tqdm_on_load fail_on_environ_validation
        additional_config.enable_cpu_binding additional_config.dp_allreduce_on_npu
        additional_config.enable_mc2_hierarchy_comm additional_config.enable_prefill_mc2
        additional_config.multistream_overlap_shared_expert
    """,
    str: """
        attention_backend gdn_prefill_backend mamba_backend mamba_cache_mode performance_mode
        prefix_caching_hash_algo safetensors_load_strategy compilation_config.cudagraph_mode
        attention_config.backend
    """,
    list: """
        cudagraph_capture_sizes numa_bind_nodes numa_bind_cpus additional_config.pa_shape_list
        compilation_config.cudagraph_capture_sizes compilation_config.compile_sizes
        compilation_config.custom_ops
    """,
}
TUNABLE = {name: kind for kind, names in _TUNABLE.items() for name in names.split()}

# Each reason, with the patterns of the names that it covers. The first that matches counts.
_REFUSED = {
    "model.path sets it": """
        model model_weights tokenizer* hf_config_path hf_token *revision download_dir
    """,
    "model.dtype sets it": "dtype",
    "run.seed sets the seed of every request": "seed use_fp64_gumbel",
    "rollout.max_context_tokens sets it": "max_model_len",
    "rollout.memory_fraction sets it": """
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
    """,
    "rollout.capture_graphs sets it": "enforce_eager",
    "rollout.share_prefixes sets it": "enable_prefix_caching",
    "rollout.tensor_parallel sets it": "tensor_parallel_size",
    "rollout.expert_parallel and rollout.replicas set it": """
        enable_expert_parallel data_parallel_size
    """,
    "the run places vLLM's processes itself, and chooses the addresses that they listen on": """
        data_parallel_* master_* nnodes node_rank distributed_executor_backend ray_* _api_process_*
    """,
    "run.stall_timeout_s says how long a sampler may stand still": "*timeout*",
    "it would open connections that the run does not control": """
        kv_transfer_config kv_events_config ec_transfer_config otlp_* collect_detailed_traces
        allowed_*
    """,
    "quantized weights give other log-probs than the trainer's, and cannot be synced": "*quant*",
    "a cache or an attention of another type gives other log-probs than the trainer's": """
        *cache_dtype* calculate_kv_scales override_attention_dtype *stochastic_rounding
        mamba_cache_philox_rounds mamba_config
    """,
    "speculative decoding bypasses our log-probs, and a draft model gets no weight sync": """
        spec_* speculative_config
    """,
    "training needs the log-probs that the run itself asks for": """
        *logprobs* logits_processors *generation_config structured_outputs_config reasoning_*
        additional_config.enable_reduce_sample additional_config.enable_async_exponential
    """,
    "the sampler would compute another model than the trainer does": """
        hf_overrides model_impl runner convert trust_remote_code disable_sliding_window
        pooler_config kv_sharing_fast_prefill
    """,
    "the sampler gets whole weights, with any adapter merged; see trainer.lora_rank": "*lora*",
    "a weight sync replaces the weights in place, and this would move or rearrange them": """
        load_format config_format model_loader_extra_config ignore_patterns pt_load_map_location
        weight_transfer_config moe_backend linear_backend kernel_config all2all_backend *eplb*
        enable_elastic_ep expert_placement_strategy additional_config.weight_nz_mode
        additional_config.enable_fused_mc2 additional_config.enable_mlapo
    """,
    "cluster.placement and rollout.sleep_level say how memory leaves the device": """
        *sleep_mode* enable_cumem_allocator *offload*
    """,
    "a sampler is split only by rollout.tensor_parallel and rollout.expert_parallel": """
        pipeline_parallel_size *context_parallel_size dcp_* cp_* *dbo* ubatch_size
    """,
    "the run relies on its own value": """
        worker_cls worker_extension_cls scheduler_cls scheduling_policy skip_tokenizer_init
        tokens_only ir_op_priority
    """,
    "trainer.replay_routes sets it": "enable_return_routed_experts",
    "run.profile_step traces the sampler": "profiler_config",
    "vLLM must see the images that the trainer does; see model.image_options": """
        mm_* *_mm_* media_io_kwargs video_* language_model_only enable_prompt_embeds
        io_processor_plugin renderer_num_workers
    """,
    "it is for vLLM's own server, which does not run here": """
        served_model_name *_metrics* enable_log_requests aggregate_engine_logging
    """,
}
_OPTIONS = EngineOptions(TUNABLE, _REFUSED, "unknown to vLLM 0.23")
option_problems = _OPTIONS.problems


def with_options(arguments: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the engine's arguments. An option's mapping adds to the one that is there."""
    mappings = _OPTIONS.mappings & options.keys()
    both = {name: arguments.get(name, {}) | options[name] for name in mappings}
    return {**arguments, **options, **both}
