#!/usr/bin/env python3
"""Compares our values and gradients with verl's and TRL's on random inputs.

Both are installed into .venv-peers on first use, without the packages that we already have.
"""

import asyncio
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentic_rl.algorithms import advantages, losses
from agentic_rl.algorithms.advantages import gae
from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.algorithms.losses import KlControl, kl_estimate, loss_weights
from agentic_rl.config.load import load_job
from agentic_rl.core.episode import Episode, Group, Turn
from agentic_rl.core.model import TokenOutputs, ValueOutputs
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.trainers.divergence import Predictions, js_divergence
from agentic_rl.trainers.head import VocabularyShard

PEERS = Path(__file__).resolve().parents[1] / ".venv-peers"
PACKAGES = (
    "verl==0.9.1 trl==1.20.0 tensordict==0.10.0 codetiming pyvers orjson importlib_metadata zipp"
)
GROUPS, SIZE, WIDTH, SEEDS, TOLERANCE = 4, 4, 12, 20, 1e-4
Comparison = tuple[str, Tensor, Tensor]


class Case:
    """Episodes with a tool's token in their middle: as our columns, and as verl's matrices."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        rng, episodes = random.Random(seed), []
        self.mask, self.rewards = torch.zeros(2, GROUPS * SIZE, WIDTH)
        for row in range(GROUPS * SIZE):
            first, second, reward = rng.randint(1, 5), rng.randint(1, 5), rng.random()
            episodes.append(Episode({}, row // SIZE, [turn(None, first), turn(0, second)], reward))
            self.mask[row, :first] = self.mask[row, first + 1 : first + 1 + second] = 1
            self.rewards[row, first + second] = reward
        self.index = np.arange(GROUPS * SIZE) // SIZE
        self.experience = Experience.of(
            [Group(episodes[n : n + SIZE]) for n in range(0, len(episodes), SIZE)]
        )

    def noise(self, scale: float = 1.0) -> Tensor:
        return scale * torch.randn_like(self.mask)

    def flat(self, matrix: Tensor) -> Tensor:
        return matrix[self.mask.bool()]

    def columns(self, **matrices: Tensor) -> Any:
        return self.experience.batch.columns | {k: self.flat(m) for k, m in matrices.items()}


def turn(parent: int | None, length: int) -> Turn:
    return Turn(parent, [1], [2] * length, None, 0, SamplingSettings(WIDTH), "stop", {})


def with_gradients(name: str, ours: Tensor, theirs: Tensor, of: Tensor) -> Iterator[Comparison]:
    yield name, ours, theirs
    slopes = (
        torch.autograd.grad(value.sum(), of, retain_graph=True)[0] for value in (ours, theirs)
    )
    yield f"{name}: gradient", next(slopes), next(slopes)


def estimators(case: Case, verl: Any) -> Iterator[Comparison]:
    given, gamma = (case.rewards, case.mask), SimpleNamespace(gamma=0.9)
    grpo = verl.compute_grpo_outcome_advantage
    pairs = {
        "GRPO": (method_of("grpo"), grpo(*given, case.index)),
        "Dr.GRPO": (
            method_of("dr_grpo"),
            grpo(*given, case.index, 0, False),
        ),
        "RLOO": (
            method_of("rloo"),
            verl.compute_rloo_outcome_advantage(*given, case.index),
        ),
        "REINFORCE++": (
            method_of("reinforce_pp", "algorithm.gamma=0.9"),
            verl.compute_reinforce_plus_plus_outcome_advantage(*given, gamma),
        ),
        "REINFORCE++ baseline": (
            method_of("reinforce_pp_baseline"),
            verl.compute_reinforce_plus_plus_baseline_outcome_advantage(*given, case.index),
        ),
    }
    for name, (method, (theirs, _)) in pairs.items():
        yield name, asyncio.run(method.estimate(case.experience, None))[0], case.flat(theirs)
    values, rewards = case.noise(), case.experience.rewards
    _, returns = verl.compute_gae_advantage_return(case.rewards, values, case.mask, 0.9, 0.8)
    ours = gae(case.columns(old_values=values), rewards, 0.9, torch.full_like(rewards, 0.8))
    yield "GAE", ours, case.flat(returns - values)


def method_of(name: str, *overrides: str) -> GradientMethod:
    quickstart = Path(__file__).resolve().parents[1] / "configs/quickstart.yaml"
    config = load_job(quickstart, [f"algorithm.name={name}", *overrides]).config
    return config.method.of(config, chat_model=None)


def policy_losses(case: Case, verl: Any) -> Iterator[Comparison]:
    from verl.workers.config import ActorConfig

    config = ActorConfig(
        strategy="fsdp", rollout_n=SIZE, use_dynamic_bsz=True, clip_ratio_high=0.28
    )
    old, advantage = case.noise(), case.noise()
    new = (old + case.noise(0.8)).requires_grad_()
    columns, outputs = (
        case.columns(old_logprobs=old, advantages=advantage),
        TokenOutputs(case.flat(new), None),
    )
    pairs = {
        "PPO with dual clip": (losses.Clipped(0.2, 0.28, 3), verl.compute_policy_loss_vanilla),
        "GSPO": (losses.SequenceClipped(0.2, 0.28), verl.compute_policy_loss_gspo),
        "CISPO": (losses.Cispo(0.2, 0.28), verl.compute_policy_loss_cispo),
    }
    for name, (objective, theirs) in pairs.items():
        for mode in (
            "token-mean",
            *(f"seq-mean-token-{end}" for end in ("mean", "sum", "sum-norm")),
        ):
            ours = objective(outputs, columns) @ loss_weights(columns.episode, mode, WIDTH)
            loss, _ = theirs(old, new, advantage, case.mask, mode, config)
            yield from with_gradients(f"{name}, {mode}", ours, loss, new)


def others(case: Case, verl: Any) -> Iterator[Comparison]:
    new, old, returns = case.noise().requires_grad_(), case.noise(), case.noise()
    for kind in ("k1", "k2", "k3"):
        yield from with_gradients(
            kind, kl_estimate(new, old, kind), verl.kl_penalty(new, old, kind), new
        )
    ours = ClippedValueLoss()(
        ValueOutputs(case.flat(new)), case.columns(old_values=old, returns=returns)
    )
    theirs, _ = verl.compute_value_loss(new, returns, old, case.mask, 0.2)
    yield from with_gradients("value loss", ours.mean(), theirs, new)
    control, controller = (
        KlControl(0.1, target=0.5, horizon=99),
        verl.AdaptiveKLController(0.1, 0.5, 99),
    )
    for kl in torch.rand(9).tolist():
        control.adapt(kl, 16)
        controller.update(kl, 16)
    yield "adaptive KL", torch.tensor(control.coef), torch.tensor(controller.value)


def of_trl(case: Case, _: Any) -> Iterator[Comparison]:
    from trl.experimental.gkd import GKDTrainer
    from trl.rewards import get_soft_overlong_punishment

    hidden, their_hidden, weight, their_weight = torch.randn(4, 30, 8).requires_grad_()
    sides = [
        Predictions(h, VocabularyShard(w))
        for h, w in ((hidden, weight), (their_hidden, their_weight))
    ]
    logits = ((side.hidden @ side.vocabulary.weight.T)[None] for side in sides)
    theirs = GKDTrainer.generalized_jsd_loss(*logits, temperature=0.7, reduction="sum")
    ours = js_divergence(*sides, torch.full([30], 0.7)).sum()
    for name, tensor in (("hidden states", hidden), ("head", weight)):
        yield from with_gradients(f"TRL's JSD, by the {name}", ours, theirs, tensor)
    episodes = [replace(episode, turns=episode.turns[:1]) for episode in case.experience.episodes]
    theirs = get_soft_overlong_punishment(5, 3)(
        [episode.turns[0].sampled_ids for episode in episodes]
    )
    yield (
        "TRL's overlong penalty",
        advantages.overlong_penalties(episodes, 3, 5),
        torch.tensor(theirs),
    )


def main() -> None:
    if not (PEERS / "verl").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", PEERS]
        subprocess.run([*pip, *PACKAGES.split()], check=True)
    sys.path.append(str(PEERS))
    from verl.trainer.ppo import core_algos

    parts: list[Callable[..., Iterator[Comparison]]] = [estimators, policy_losses, others, of_trl]
    worst: dict[str, float] = {}
    for seed in range(SEEDS):
        for name, ours, theirs in (each for part in parts for each in part(Case(seed), core_algos)):
            error = ((ours - theirs).abs().max() / theirs.abs().max()).detach().nan_to_num(1.0)
            worst[name] = max(worst.get(name, 0.0), float(error))
    for name, error in worst.items():
        print(f"{'ok' if error < TOLERANCE else 'DIFFERS':<8}{error:.1e}  {name}")
    print(f"{len(worst)} comparisons; the largest relative difference is {max(worst.values()):.1e}")
    sys.exit(max(worst.values()) >= TOLERANCE)


if __name__ == "__main__":
    main()
