import dataclasses

import pytest

from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.samplers.vllm.options import TUNABLE, option_problems, with_options
from tests.support.jobs import load_config, write_job
from tests.support.local import sampler_settings

OPTIONS = "rollout.engine_options"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{OPTIONS}.quantization=fp8", "quantization is refused: quantized weights"),
        (f"{OPTIONS}.kv_cache_dtype=fp8", "kv_cache_dtype is refused: .* other log-probs"),
        (f"{OPTIONS}.speculative_config.method=ngram", "refused: speculative decoding"),
        (f"{OPTIONS}.logprobs_mode=processed_logprobs", "refused: training needs the log-probs"),
        (f"{OPTIONS}.gpu_memory_utilization=0.5", "refused: rollout.memory_fraction sets it"),
        (f"{OPTIONS}.master_addr=0.0.0.0", "refused: .* the addresses"),
        (f"{OPTIONS}.enable_sleep_mode=false", "refused: .*rollout.sleep_level"),
        (f"{OPTIONS}.additional_config.weight_nz_mode=2", "nz_mode is refused: a weight sync"),
        (f"{OPTIONS}.additional_config.other=1", "other is not known to keep log-probs exact"),
        (f"{OPTIONS}.max_num_seq=4", r"seq is unknown to vLLM 0.23; did you mean max_num_seqs\?"),
        (f"{OPTIONS}.max_num_seqs=true", "max_num_seqs should be a whole number"),
        (f"{OPTIONS}.compilation_config=3", "compilation_config should be a mapping"),
        (f"{OPTIONS}.max_num_seqs=4 rollout.backend=embedded", "backend: sglang or vllm"),
        ("rollout.expert_parallel=2 rollout.backend=embedded", "needs rollout.backend: vllm"),
        ("rollout.expert_parallel=2 rollout.tensor_parallel=4", "1 or a multiple of"),
    ],
)
def test_a_config_is_refused_with_the_reason(tiny, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(write_job(tmp_path, tiny()), overrides.split())


def test_a_mapping_adds_to_the_devices_own():
    options = {"additional_config": {"enable_prefill_mc2": True}, "max_num_seqs": 4}
    assert not list(option_problems(options))
    arguments = with_options(DEVICES["npu"].vllm_arguments(0.5), options)
    both = {"enable_cpu_binding": False, "enable_prefill_mc2": True}
    assert (arguments["additional_config"], arguments["max_num_seqs"]) == (both, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("vllm_on_cpu")
def test_each_of_vllms_arguments_is_taken_or_has_a_reason():
    from vllm import AsyncEngineArgs, config

    def names(kind, prefix=""):
        return {prefix + field.name for field in dataclasses.fields(kind)}

    assert not [
        problem
        for problem in option_problems(dict.fromkeys(names(AsyncEngineArgs)))
        if "is unknown" in problem
    ]
    known = names(AsyncEngineArgs) | names(config.CompilationConfig, "compilation_config.")
    known |= names(config.AttentionConfig, "attention_config.")
    assert {name for name in TUNABLE if not name.startswith("additional_config.")} <= known


@pytest.mark.slow
@pytest.mark.usefixtures("vllm_on_cpu")
def test_a_value_that_vllm_refuses_names_the_key(tiny):
    from agentic_rl.samplers.vllm.engine import start_engine

    settings = sampler_settings(64, backend="vllm", engine_options={"max_num_seqs": 0})
    with pytest.raises(UserError, match=r"rollout\.engine_options {'max_num_seqs': 0}"):
        start_engine(tiny(), settings)
