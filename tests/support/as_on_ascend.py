"""A vLLM worker on a CPU, whose latent attention computes with copies as on Ascend."""

from agentic_rl.samplers.vllm.worker import WorkerExtension  # noqa: F401
from tests.support.ascend.vllm_ascend import latent_copies  # noqa: F401
