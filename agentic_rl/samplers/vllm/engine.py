"""vLLM's config from ours, and how the processes of one replica find each other."""

import json
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import has_vision, read_config
from agentic_rl.samplers.backend import LOOPBACK, ReplicaRank, SamplerSettings
from agentic_rl.samplers.overrides import hf_overrides
from agentic_rl.samplers.vllm.options import with_options
from agentic_rl.samplers.vllm.plugin import meet_at, run_engine_core

# In its default context, vLLM gives even the largest GPU the smallest batches.
_CONTEXT = UsageContext.LLM_CLASS


@dataclass(frozen=True)
class MasterAddress:
    """Where a replica's first engine waits for the others."""

    host: str
    port: int


def start_engine(folder: Path, settings: SamplerSettings) -> AsyncLLM:
    quiet = settings.config.engine_options.get("disable_log_stats", True)
    with _master_address(settings) as master:
        config = engine_config(folder, settings, master)
        EngineCoreProc.run_engine_core = staticmethod(run_engine_core)
        return AsyncLLM.from_vllm_config(config, usage_context=_CONTEXT, disable_log_stats=quiet)


def start_followers(folder: Path, settings: SamplerSettings) -> MultiprocExecutor:
    """Starts this node's workers for an engine on another node."""
    with _master_address(settings) as master:
        return MultiprocExecutor(engine_config(folder, settings, master))


def engine_config(folder: Path, settings: SamplerSettings, master: MasterAddress) -> VllmConfig:
    keys, model = settings.config, read_config(folder)
    ours = {
        "model": str(folder),
        "config_format": "hf",  # a Mistral folder has a second config, and second weights
        "load_format": "safetensors",
        "dtype": settings.dtype,
        "max_model_len": settings.context_tokens,
        "hf_overrides": hf_overrides(model),
        "worker_extension_cls": "agentic_rl.samplers.vllm.worker.WorkerExtension",
        "enable_sleep_mode": settings.sleeps,
        "enable_prefix_caching": keys.share_prefixes,
        "enable_return_routed_experts": settings.gives_routes,
        "scheduling_policy": "priority",
        "logprobs_mode": "raw_logprobs",
        "skip_tokenizer_init": not has_vision(model),  # its image processor needs one
        # Two processes would each keep a half, and a cancelled request puts them out of step.
        "mm_processor_cache_gb": 0,
        "generation_config": "vllm",  # not the model's own sampling defaults
        "use_tqdm_on_load": False,
        "enforce_eager": not keys.capture_graphs,
    }
    ours |= _parallel_arguments(settings, master)
    ours |= settings.device.vllm_arguments(keys.memory_fraction)
    try:
        arguments = AsyncEngineArgs(**with_options(ours, keys.engine_options))
        return arguments.create_engine_config(_CONTEXT)
    except (ValueError, KeyError, NotImplementedError) as error:
        if not keys.engine_options:
            raise
        raise UserError(
            f"vLLM refuses its settings, with rollout.engine_options {keys.engine_options}: {error}"
        ) from error


def _parallel_arguments(settings: SamplerSettings, master: MasterAddress) -> dict[str, Any]:
    keys, rank = settings.config, settings.rank
    arguments: dict[str, Any] = {
        "tensor_parallel_size": keys.tensor_parallel,
        "distributed_executor_backend": "mp" if keys.tensor_parallel > 1 else "uni",
        "data_parallel_size": keys.replica_engines,
        "enable_expert_parallel": keys.expert_parallel > 1,
        "enable_ep_weight_filter": keys.expert_parallel > 1,  # a device reads only its own experts
        "master_addr": master.host,
        "data_parallel_rpc_port": master.port,
    }
    if rank and keys.replica_engines > 1:
        arguments["data_parallel_rank"] = rank.number
    elif rank:
        arguments |= {"nnodes": rank.count, "node_rank": rank.number}
    return arguments


@contextmanager
def _master_address(settings: SamplerSettings) -> Iterator[MasterAddress]:
    """Within this, the replica's processes can start. Its first actor says where it listens."""
    alone = FileRendezvous(Path(tempfile.gettempdir())), f"agentic_rl-vllm-{uuid.uuid4().hex}"
    rank = settings.rank or ReplicaRank(0, 1, LOOPBACK, *alone)
    meet_at(rank.rendezvous, rank.replica)
    store = rank.rendezvous.store(rank.replica, rank.count)
    if rank.number:
        yield MasterAddress(**json.loads(store.get("master")))
        return
    with _reserved_port(rank.address) as port:
        master = MasterAddress(rank.address, port)
        store.set("master", json.dumps(asdict(master)))
        yield master


@contextmanager
def _reserved_port(host: str) -> Iterator[int]:
    """The system gives it to nobody else, and a server that names it can still listen there."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
