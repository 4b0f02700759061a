"""The SGLang back end, and the arguments and variables of its engine."""

import json
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from agentic_rl.devices import sglang_settings
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import TIMEOUT
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import read_config
from agentic_rl.models.delta_net import has_delta_net
from agentic_rl.samplers.backend import LOOPBACK, EngineBackend, HostedSampler
from agentic_rl.samplers.config import RolloutConfig
from agentic_rl.samplers.overrides import hf_overrides, ignored_setting, is_compared
from agentic_rl.samplers.reply import ReplyRules
from agentic_rl.samplers.sglang.client import EngineClient
from agentic_rl.samplers.sglang.interpreter import find_python, python_problem
from agentic_rl.samplers.sglang.sampler import SglangSampler

_SPARE_TOKENS = 8  # SGLang keeps the last few of its context from any request
_VARIABLES = {
    "SGLANG_HOST_IP": LOOPBACK,  # unset, SGLang finds its address by routing to a public one
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # it would open a port that takes pickles
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the spare tokens, which are never used
    "SGLANG_ENABLE_DELAY_SAMPLE": "0",  # a batch's tokens are chosen right after its forward pass
    "TQDM_DELAY": "1e9",  # in seconds; it has no switch for its progress bars
}


class Sglang(EngineBackend):
    title = "SGLang"
    used_keys = (
        *("rollout.tensor_parallel", "rollout.engine_options", "rollout.python"),
        *("rollout.sleep_level", "rollout.memory_fraction", "rollout.capture_graphs"),
    )
    is_only_by_name = True

    async def open(self, folder: Path) -> HostedSampler:
        settings = self.settings
        # Again, as this may be another node than the driver's.
        if problem := python_problem(python := find_python(settings.config.python)):
            raise UserError(f"rollout.backend: {problem}")
        rules = ReplyRules.read(folder, settings.context_tokens, settings.template)
        variables = sglang_settings.variables(settings.device, sleeps=settings.sleeps) | _VARIABLES
        # Otherwise collectives listen on whatever address the host's name resolves to.
        interfaces = {f"{name}_SOCKET_IFNAME": "lo" for name in ("GLOO", "NCCL", "HCCL")}
        arguments = self._arguments(folder)
        engine = await EngineClient.launch(python, interfaces | dict(os.environ) | variables)
        sampler = SglangSampler(engine, rules, self.sleep_level)
        try:
            await sampler.start(arguments, settings.device)
        except RuntimeError as error:
            if not (options := settings.config.engine_options):
                raise
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(
                f"SGLang did not start, with rollout.engine_options {options}: {cause}"
            ) from error
        return sampler

    @classmethod
    def lacking(cls, config: RolloutConfig, device: Device) -> str | None:
        return python_problem(find_python(config.python))

    @classmethod
    def check_model(cls, model: PreTrainedConfig, device: Device) -> None:
        if not device.is_accelerator and (has_delta_net(model) or not is_compared(model)):
            raise UserError(
                f"rollout.backend: on a CPU, SGLang cannot run this {model.model_type} model"
            )
        if key := ignored_setting(model):
            raise UserError(
                f"rollout.backend: SGLang would ignore this model's {key}: {getattr(model, key)}"
            )

    def _arguments(self, folder: Path) -> dict[str, Any]:
        settings, keys = self.settings, self.settings.config
        ours = {
            "model_path": str(folder),
            "load_format": "safetensors",
            "dtype": str(settings.dtype).removeprefix("torch."),
            "device": settings.device.kind,
            "context_length": settings.context_tokens + _SPARE_TOKENS,
            "json_model_override_args": json.dumps(_overrides(read_config(folder))),
            "tp_size": keys.tensor_parallel,
            "mem_fraction_static": keys.memory_fraction,
            "disable_cuda_graph": not keys.capture_graphs,
            "disable_radix_cache": not keys.share_prefixes,
            "enable_memory_saver": settings.sleeps,
            "enable_weights_cpu_backup": self.sleep_level == 1,
            "enable_priority_scheduling": True,
            "disable_priority_preemption": True,
            "skip_tokenizer_init": True,
            "enable_multimodal": False,
            "grammar_backend": "none",
            "incremental_streaming_output": True,
            "sleep_on_idle": True,  # or else it would keep a core busy
            "watchdog_timeout": TIMEOUT.total_seconds(),
            "dist_timeout": int(TIMEOUT.total_seconds()),
            "host": LOOPBACK,
            "nccl_port": 0,  # its ranks meet at a file; unset, it tries ports on every interface
        }
        own = sglang_settings.arguments(settings.device, settings.context_tokens)
        return ours | own | keys.engine_options


def _overrides(model: PreTrainedConfig) -> dict[str, Any]:
    """vLLM's, as SGLang reads a config in nearly the same way."""
    overrides = hf_overrides(model)
    is_deepseek = model.model_type == "deepseek_v3"
    if is_deepseek:
        overrides["moe_layer_freq"] = 1  # which transformers assumes, and does not write
    if rope := overrides.get("rope_parameters"):
        # These are merged into the model's own, so leaving a key out would not remove it.
        rope["extrapolation_factor"] = 1
        if not is_deepseek:  # it would read these for any model, and `attn_factor` has them already
            rope |= {"mscale": None, "mscale_all_dim": None}
    return overrides
