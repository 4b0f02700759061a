"""Measures the extra memory and the time of a weight sync, by model size and bucket size."""

import argparse
import asyncio
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from benchmarks.workloads import MODEL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from agentic_rl.app.build import choose_ray, cluster_plan
from agentic_rl.app.setup import set_up
from agentic_rl.cluster.launch import ClusterPlan, launch
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.config.load import load_job
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.runtime.restarts import Restarts

QUICKSTART = Path(__file__).resolve().parents[1] / "configs/quickstart.yaml"
MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--bucket-mib", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--backend", choices=["embedded", "vllm"], default="vllm")
    args = parser.parse_args()
    # Otherwise memory that the allocator has kept would hide a new peak.
    os.environ["GLIBC_TUNABLES"] = f"glibc.malloc.mmap_threshold={2**16}"
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as folder:
            size = save_random_model(Path(folder), layers)
            for placement in ("colocated", "disaggregated"):
                print(f"{size / MIB:.0f} MiB of weights, {placement}", flush=True)
                keys = [f"cluster.placement={placement}", f"rollout.backend={args.backend}"]
                run(folder, keys, args.bucket_mib)


def save_random_model(folder: Path, layers: int) -> int:
    """No tensor is above 4 MiB, as one that is larger than a bucket travels alone."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=2048, num_hidden_layers=layers, **sizes))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def run(folder: str, keys: list[str], buckets_mib: list[int]) -> None:
    keys = [f"model.path={folder}", f"run.dir={folder}", "trainer.tensor_parallel=2", *keys]
    job = load_job(QUICKSTART, [*keys, "cluster.device=cpu"])
    ray_cluster = choose_ray(job.config)
    plan = cluster_plan(set_up(job, ray_cluster.available()))
    with ray_cluster.running(plan.layout) as rendezvous:
        asyncio.run(measure(plan, rendezvous, buckets_mib))


async def measure(plan: ClusterPlan, rendezvous: Rendezvous, buckets_mib: list[int]) -> None:
    async with launch(plan, rendezvous, Restarts(0)) as cluster:
        sync = cluster.placement._placement
        await sync.samplers.call(SamplerActor.pause)
        await sync.run(version=0)  # the first one also maps the model's own files
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for mib in buckets_mib:
            before, started = list(map(reset_peak, processes)), time.perf_counter()
            await replace(sync, bucket_bytes=mib * MIB).run(version=0)
            seconds = time.perf_counter() - started
            rises = [peak_bytes(p) - start for p, start in zip(processes, before, strict=True)]
            print(
                f"  {mib:3} MiB buckets: {max(rises) / MIB:4.0f} MiB more in the worst process, "
                f"{rises[0] / MIB:2.0f} in the driver; {seconds:.1f} s",
                flush=True,
            )


def reset_peak(process: psutil.Process) -> int:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return peak_bytes(process)


def peak_bytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


if __name__ == "__main__":
    main()
