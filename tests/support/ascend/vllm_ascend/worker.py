import os
from types import SimpleNamespace

import torch
from torch import nn
from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.v1.sample.sampler import Sampler

from agentic_rl.devices.vllm_cpu import worker
from agentic_rl.devices.vllm_cpu.layers import PlainExperts
from vllm_ascend import latent_copies  # noqa: F401

_EXPERTS = ("w13_weight", "w2_weight")


class TransposedExperts(PlainExperts):
    def process_weights_after_loading(self, layer):
        assert os.environ.get("VLLM_ASCEND_ENABLE_FUSED_MC2", "0") == "0", "experts would be NZ"
        for name in _EXPERTS:
            transposed = getattr(layer, name).transpose(1, 2).contiguous()
            setattr(layer, name, nn.Parameter(transposed, requires_grad=False))
        vars(self).setdefault("captured", layer.w13_weight.untyped_storage())

    def apply_monolithic(self, layer, *args, **kwargs):
        assert layer.w13_weight.untyped_storage() is self.captured, "graphs read the old address"
        as_stored = {name: getattr(layer, name).transpose(1, 2) for name in _EXPERTS}
        held = {name: getattr(layer, name) for name in ("expert_map", "e_score_correction_bias")}
        record = layer.router.capture_fn
        router = SimpleNamespace(capture_fn=record and (lambda chosen: record(_own_part(chosen))))
        view = SimpleNamespace(**{**vars(layer), **held, **as_stored, "router": router})
        return super().apply_monolithic(view, *args, **kwargs)


def _own_part(chosen):
    """Before an all-to-all, each tensor rank routes only its part of the engine's tokens."""
    context, group = get_forward_context(), get_tp_group()
    if context.dp_metadata:
        counts = context.dp_metadata.num_tokens_across_dp_cpu.tolist()
        chosen = chosen.split(counts)[get_dp_group().rank_in_group]
    context.num_tokens, context.moe_comm_type = len(chosen), SimpleNamespace(name="ALLTOALL")
    padded = nn.functional.pad(chosen, (0, 0, 0, max(0, group.world_size - len(chosen))))
    return padded.tensor_split(group.world_size)[group.rank_in_group]


def _draw_row_by_row(*_):
    raise AssertionError("its noise is drawn on a side stream, with a call for each seed")


class NPUWorker(worker.PlainCpuWorker):
    def init_device(self):
        assert self.parallel_config.world_size == torch.npu.device_count()
        assert not torch.cuda.is_available(), "MindSpeed's patches break vLLM"
        if self.model_config.enable_sleep_mode:
            assert "expandable_segments:True" not in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
        if self.parallel_config.enable_expert_parallel:
            assert int(os.environ.get("HCCL_BUFFSIZE", "200")) > 200, "HCCL_BUFFSIZE is too SMALL"
        os.environ["NPU_DOUBLE_LOCAL_RANK"] = str(self.local_rank)
        worker.PlainExperts = TransposedExperts
        super().init_device()
        self.model_runner.sampler = Sampler()  # so raw log-probs, whatever was asked for
        self.model_runner.sampler.topk_topp_sampler.forward = _draw_row_by_row

    def sleep(self, level=1):
        super().sleep(level)
        self._corrupts = level == 2 and os.environ.get("NPU_DOUBLE_BAD_DEEP_SLEEP")

    def wake_up(self, tags=None):
        assert os.environ.get("VLLM_ASCEND_ENABLE_NZ", "1") == "0", "FRACTAL_NZ mode is enabled"
        super().wake_up(tags)
        if tags and "weights" not in tags:
            return
        for layer in self.get_model().modules():
            for name in filter(lambda name: hasattr(layer, name), _EXPERTS):
                setattr(layer, name, nn.Parameter(getattr(layer, name).transpose(1, 2), False))
            if self._corrupts and hasattr(layer, "cos_sin_cache"):
                layer.cos_sin_cache.zero_()
