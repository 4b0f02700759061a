"""The parity checks. They run in turn on one cluster, each on the state that the last one left."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from agentic_rl.cluster.launch import Cluster, ClusterPlan
from agentic_rl.cluster.weight_sync import MAX_SLEEP_DRIFT, probe, sleep_drift
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.gap import usual_limit
from agentic_rl.core.model import TokenOutputs

_LR = 1e-2  # so large that a sampler with the old weights cannot pass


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
        ours = (mean / share for mean in self._read(first / "exp_avg").parameters())
        error = _worst_error(ours, _gradients(self._read(self._plan.model_folder), batch))
        return Result("gradients", "worst relative error against transformers", error, self._limit)

    async def _sync(self) -> Result:
        """From the optimizer's weights, so it also shows that the update reached the trainer's."""
        batch, updated = await self._sample(), self._read(self._plan.run.dir / "first/weights")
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
        old, new = (self._read(folder / "weights").parameters() for folder in (earlier, later))
        return [after - before for before, after in zip(old, new, strict=True)]

    def _read(self, folder: Path) -> nn.Module:
        config = AutoConfig.from_pretrained(self._plan.model_folder)
        return AutoModelForCausalLM.from_pretrained(
            folder, config=config, generation_config=GenerationConfig(), dtype=torch.float32
        )


def _loss(outputs: TokenOutputs, columns: Columns) -> Tensor:
    return outputs.logprobs + outputs.entropy


def _gradients(model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
    losses = _loss(_score(model, batch), batch.columns)
    return torch.autograd.grad(losses, [*model.parameters()], batch.columns.loss_weights)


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
