import os

from agentic_rl.devices.vllm_cpu.platform import PlainCpuPlatform


class NPUPlatform(PlainCpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "vllm_ascend.worker.NPUWorker"
        if not vllm_config.model_config.enforce_eager:
            assert os.environ.get("TASK_QUEUE_ENABLE") != "2", "no graph capture at this level"
        _run_eagerly(vllm_config)


def _run_eagerly(vllm_config):
    from vllm.config import CompilationMode, CUDAGraphMode

    compilation = vllm_config.compilation_config
    assert not compilation.cudagraph_mode.requires_piecewise_compilation(), "EL0009: no streams"
    compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
    compilation.custom_ops = ["none"]
    vllm_config.model_config.enforce_eager = True
