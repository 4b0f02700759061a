"""Running the parity checks in each scenario, as far as this machine allows it."""

import asyncio
import tempfile
import traceback
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.text import Text
from torch import Tensor, nn
from torch.distributions import Categorical
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from agentic_rl.app.build import choose_ray, cluster_plan
from agentic_rl.app.doctor.scenarios import SCENARIOS, Scenario, save_model
from agentic_rl.app.setup import set_up, with_sampler_chosen
from agentic_rl.cluster.launch import Cluster, ClusterPlan, launch
from agentic_rl.cluster.probes import MAX_SLEEP_DRIFT, probe, sleep_drift
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import load_job
from agentic_rl.config.schema import Config, keys
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.episode import Task
from agentic_rl.core.gap import usual_limit
from agentic_rl.core.model import TokenOutputs
from agentic_rl.core.section import OnlyFor
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import UserError
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.weights.pieces import open_tensors
from agentic_rl.weights.trained import Adapters, read_adapters

_LR = 1e-2  # so large that a sampler with the old weights cannot pass
_NEED_TWO_DEVICES = ("_parallel", "rollout.replicas", "cluster.placement")  # the ends of keys


@reaping()
def self_test(device: Device, overrides: list[str]) -> None:
    outcomes = [_passes(scenario, device, overrides) for scenario in SCENARIOS]
    if not all(outcomes):
        raise UserError("the self-test failed; please put all of this output in a bug report")
    print("\nThe self-test passed.")


def _passes(scenario: Scenario, device: Device, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory(prefix="agentic_rl-") as folder:
        file = write_job(Path(folder), scenario.model)
        ours = [f"cluster.device={device.kind}", f"cluster.devices={min(2, device.count() or 2)}"]
        config = with_sampler_chosen(load_job(file, [*ours, *overrides]).config, device)
        if config.cluster.address:
            raise UserError(
                "cluster.address: the self-test runs on one machine; run it on each node"
            )
        sampler, shown = config.rollout.backend, _possible(scenario.overrides, config)
        ours += [*_possible("rollout.memory_fraction=0.2", config), *shown]
        job = load_job(file, [*ours, *overrides, f"rollout.backend={sampler}"])
        ray_cluster = choose_ray(job.config)
        setup = set_up(job, ray_cluster.available())
        plan = cluster_plan(setup)
        dtype = str(plan.trainer.dtype).removeprefix("torch.")
        print(f"\n{scenario.model}, {sampler} sampler, {dtype}", *shown, flush=True)
        try:
            with ray_cluster.running(plan.layout) as rendezvous:
                return asyncio.run(_run_checks(plan, rendezvous))
        except Exception:  # it is the finding, and the next scenario may still tell more
            print(Text.from_ansi(traceback.format_exc()).plain, flush=True)  # Ray colours its own
            return False


def _possible(overrides: str, config: Config) -> list[str]:
    """Returns those that suit the config's devices and its sampler."""

    def suits(key: str) -> bool:
        if config.cluster.devices == 1 and key.endswith(_NEED_TWO_DEVICES):
            return False
        choosers = (mark.chooser for mark in keys()[key][1] if isinstance(mark, OnlyFor))
        return SAMPLERS.key not in choosers or SAMPLERS[config.rollout.backend].uses(key)

    return [word for word in overrides.split() if suits(word.partition("=")[0])]


async def _run_checks(plan: ClusterPlan, rendezvous: Rendezvous) -> bool:
    passed = True
    async with launch(plan, rendezvous, Restarts(0)) as cluster:
        async for result in Checks(cluster, plan).results():
            print(
                f"  {'ok' if result.passed else 'FAILED':<8}{result.check:<16}{result.measure}: "
                f"{result.value:.2g} (limit {result.limit:g})",
                flush=True,
            )
            passed &= result.passed
    return passed


async def unused_agent(task: Task, chat: Any) -> float:
    """A job needs one, but the checks talk to the samplers themselves."""
    raise NotImplementedError


def write_job(folder: Path, model: str) -> Path:
    save_model(folder / "model", model)
    (folder / "tasks.jsonl").write_text('{"task": 1}\n')
    config = {
        "model": {"path": "model"},
        "data": {"train": "tasks.jsonl"},
        "agent": {"path": f"{__name__}:{unused_agent.__name__}"},
        "trainer": {"max_grad_norm": None, "weight_decay": 0},
        "cluster": {"sync_bucket_mib": 2},
        "run": {"dir": "."},
    }
    (file := folder / "self-test.yaml").write_text(yaml.safe_dump(config))
    return file


@dataclass(frozen=True)
class Result:
    check: str
    measure: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # not true of NaN


class Checks:
    def __init__(self, cluster: Cluster, plan: ClusterPlan) -> None:
        self._cluster, self._plan = cluster, plan
        self._policy = cluster.roles.policy
        self._version = 0
        self._limit = usual_limit(plan.trainer.dtype)

    async def results(self) -> AsyncIterator[Result]:
        cluster, context = self._cluster, self._plan.sampler.context_tokens
        drift = await sleep_drift(cluster.placement, cluster.placement.samplers, context)
        limit = min(self._limit, MAX_SLEEP_DRIFT)
        yield Result("sleep and wake", "largest change of a log-prob", drift, limit)
        batch = await self._sample()
        yield await self._gradients(batch)
        yield await self._sync()
        yield await self._resume(batch)

    async def _gradients(self, batch: Batch) -> Result:
        async with self._training():
            first = await self._update(batch, "first")
        # After one update, Adam's mean is a known share of the gradient.
        share = 1 - self._plan.trainer.config.adam_betas[0]
        expected = _gradients(self._read(self._plan.model_folder), batch)
        if adapters := self._adapters(first):  # an up matrix starts at zero, so only it has one
            means = [up for _, up in read_adapters(open_tensors(first / "exp_avg")).values()]
            expected = {n: expected[f"{n}.weight"] @ down.T for n, (down, _) in adapters.items()}
        else:
            means = list(self._read(first / "exp_avg").parameters())
        error = _worst_error((mean / share for mean in means), expected.values())
        return Result("gradients", "worst relative error against transformers", error, self._limit)

    async def _sync(self) -> Result:
        """From the optimizer's weights, so it also shows that the update reached the trainer's."""
        batch, updated = await self._sample(), self._trained(self._plan.run.dir / "first")
        gaps = _score(updated, batch).logprobs.detach() - batch.columns.sampler_logprobs
        mean = float(gaps.abs().mean())
        return Result("weight sync", "mean log-prob gap after an update", mean, self._limit)

    async def _resume(self, batch: Batch) -> Result:
        first = self._plan.run.dir / "first"
        async with self._training():
            unbroken = await self._update(batch, "unbroken")
            await self._policy.load(first)
            resumed = await self._update(batch, "resumed")
        error = _worst_error(self._change(first, resumed), self._change(first, unbroken))
        return Result("resume", "worst relative error of the next update", error, self._limit)

    async def _sample(self) -> Batch:
        batch = await probe(self._cluster.placement.samplers, self._plan.sampler.context_tokens, 0)
        return batch.with_columns(loss_weights=torch.linspace(-1, 2, len(batch.columns.episode)))

    async def _update(self, batch: Batch, checkpoint: str) -> Path:
        await self._policy.forward_backward(batch, _loss)
        await self._policy.step(_LR)
        await self._policy.save(folder := self._plan.run.dir / checkpoint)
        return folder

    @asynccontextmanager
    async def _training(self) -> AsyncIterator[None]:
        async with self._cluster.placement.training():
            yield
        self._version += 1
        await self._cluster.placement.publish(self._version)

    def _change(self, earlier: Path, later: Path) -> list[Tensor]:
        adapted = {f"{layer}.weight" for layer in self._adapters(earlier)}
        old, new = (dict(self._trained(folder).named_parameters()) for folder in (earlier, later))
        return [new[name] - old[name] for name in old if not adapted or name in adapted]

    def _trained(self, checkpoint: Path) -> nn.Module:
        adapters = self._adapters(checkpoint)
        model = self._read(self._plan.model_folder if adapters else checkpoint / "weights")
        for layer, (down, up) in adapters.items():
            model.get_parameter(f"{layer}.weight").data += up @ down
        return model

    def _adapters(self, checkpoint: Path) -> Adapters:
        """With their scale in the down matrices. Without LoRA there are none."""
        if not (keys := self._plan.trainer.config).lora_rank:
            return {}
        found = read_adapters(open_tensors(checkpoint / "adapters")).items()
        return {n: (down * keys.lora_alpha / keys.lora_rank, up) for n, (down, up) in found}

    def _read(self, folder: Path) -> nn.Module:
        """What a checkpoint does not hold, as a router's bias, is the starting model's."""
        config = AutoConfig.from_pretrained(start := self._plan.model_folder)
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict={**open_tensors(start), **open_tensors(folder)},
            generation_config=GenerationConfig(),
            dtype=torch.float32,
        )


def _loss(outputs: TokenOutputs, columns: Columns) -> Tensor:
    return outputs.logprobs + outputs.entropy


def _gradients(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    losses, named = _loss(_score(model, batch), batch.columns), dict(model.named_parameters())
    gradients = torch.autograd.grad(losses, [*named.values()], batch.columns.loss_weights)
    return dict(zip(named, gradients, strict=True))


def _score(model: nn.Module, batch: Batch) -> TokenOutputs:
    """On the CPU, one row at a time."""
    logprobs, entropies = [], []
    for row in batch.rows:
        tokens = torch.from_numpy(row.tokens)
        choice = Categorical(logits=model(tokens[None]).logits[0, row.actions - 1])
        logprobs.append(choice.log_prob(tokens[row.actions]))
        entropies.append(choice.entropy())
    return TokenOutputs(torch.cat(logprobs), torch.cat(entropies))


@torch.no_grad()
def _worst_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())
