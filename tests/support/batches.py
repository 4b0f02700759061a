"""Batches that are ready to train on."""

import random

import torch

from agentic_rl.algorithms.losses import PolicyLoss, loss_weights
from agentic_rl.batching.rows import to_batch
from tests.support import reference
from tests.support.episodes import episode, random_groups, turn

LOSS = PolicyLoss(entropy_coef=0.05)


def random_batch(seed):
    groups = random_groups(random.Random(seed))
    episodes = [episode for group in groups for episode in group.episodes]
    advantages = reference.grpo_advantages(groups)
    return episodes, advantages, trainable(episodes, advantages)


def long_batch():
    """A group under a long prompt, and an agent whose earlier replies lose their thoughts."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 300) for _ in range(count)]

    prompt, history = tokens(150), tokens(121)
    episodes = [episode(turn(prompt, tokens(5 + n))) for n in range(4)]
    episodes.append(episode(*(turn(history[:n], tokens(6)) for n in range(21, 122, 20))))
    advantages = [1.0, -0.5, 0.7, -1.2, 0.9]
    return episodes, advantages, trainable(episodes, advantages)


def trainable(episodes, advantages):
    batch = to_batch(episodes)
    return batch.with_columns(
        advantages=torch.tensor(advantages)[batch.columns.episode],
        loss_weights=loss_weights(batch.columns.episode, "token-mean"),
    )


def train(trainer, seeds, lr=1e-2):
    for seed in seeds:
        trainer.forward_backward(random_batch(seed)[2], LOSS)
        trainer.step(lr)
    return {name: tensor.clone() for name, tensor in trainer.weights()}
