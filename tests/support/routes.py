"""Made-up routes, and plain transformers forced to take them."""

from dataclasses import replace

import numpy as np
import torch

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.routes import Routes
from tests.support import reference


def routers(model):
    return [module for name, module in model.named_modules() if name.endswith("mlp.gate")]


def with_random_routes(episodes, model):
    """Returns the episodes with routes, and the one that each prefix must get.

    Turns disagree on what they share. Every third has none, and every fourth is of later weights.
    """
    rng, router = np.random.default_rng(0), routers(model)[0]
    routed, given = [], []
    for episode in episodes:
        turns = []
        for index, turn in enumerate(episode.turns):
            ids = (reference.prompt_of(episode.turns, index) + turn.sampled_ids)[:-1]
            scores = rng.random((len(ids), len(routers(model)), len(router.weight)))
            experts = scores.argsort()[..., : model.config.num_experts_per_tok].astype(np.uint8)
            routes = Routes(0, np.array(ids, np.int32), experts, version=int(len(given) % 4 == 3))
            given.append(None if len(given) % 3 == 2 else routes)
            turns.append(replace(turn, routes=given[-1]))
        routed.append(replace(episode, turns=turns))
    by_prefix = {}
    for version in (1, 0):
        for routes in (routes for routes in given if routes and routes.version == version):
            for place, experts in enumerate(routes.experts):
                by_prefix.setdefault(tuple(routes.ids[: place + 1].tolist()), experts)
    return routed, by_prefix


def force_routes(model, by_prefix):
    ids = []

    def choose(layer, chosen):
        for place in range(len(ids)):
            if (experts := by_prefix.get(tuple(ids[: place + 1]))) is not None:
                chosen[place] = torch.from_numpy(experts[layer])
        return chosen

    model.register_forward_pre_hook(
        lambda _, args: ids.__setitem__(slice(None), args[0][0].tolist())
    )
    change_choices(model, choose)


def change_choices(model, choose):
    """`choose` takes a layer's number and its own choice. The weights stay the router's."""
    config = model.config

    def hook(router, _, output):
        chosen = choose(routers(model).index(router), output[2].clone())
        is_softmax = config.model_type == "qwen3_moe"
        weights = (output[0].softmax(-1) if is_softmax else output[0].sigmoid()).gather(1, chosen)
        if config.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return output[0], weights * (1 if is_softmax else config.routed_scaling_factor), chosen

    for router in routers(model):
        router.register_forward_hook(hook)


def gaps(trainer, episodes, version):
    """On this version's tokens: the largest gap with replay, and the mean one without."""
    bare = [replace(e, turns=[replace(t, routes=None) for t in e.turns]) for e in episodes]
    replayed, own = (
        (trainer.score(batch).outputs.logprobs - batch.columns.sampler_logprobs)[
            batch.columns.sampler_version == version
        ].abs()
        for batch in map(to_batch, (episodes, bare))
    )
    return float(replayed.max()), float(own.mean())
