"""Routing replay on one rank. test_parallel.py has the other layouts."""

from unittest import mock

import pytest
import torch

from tests.support import reference
from tests.support.batches import LOSS, random_batch, trainable
from tests.support.local import gradients, make_trainer
from tests.support.routes import force_routes, with_random_routes
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("is_normalised", "min_shared"), [(False, 0), (True, 1)])
def test_gradients_equal_transformers_with_forced_routes(tmp_path, is_normalised, min_shared):
    folder = save_model(tmp_path, "qwen3-moe", norm_topk_prob=is_normalised)
    plain = reference.load(folder)
    episodes, advantages, _ = random_batch(0)
    episodes, by_prefix = with_random_routes(episodes, plain)
    force_routes(plain, by_prefix)
    reference.grpo_loss(plain, episodes, advantages, old=plain, entropy_coef=0.05).backward()
    trainer = make_trainer(folder, min_shared_tokens=min_shared)
    trainer.forward_backward(trainable(episodes, advantages), LOSS)
    torch.testing.assert_close(gradients(trainer), reference.gradients(plain), atol=1e-5, rtol=0)


def test_routes_do_not_outlast_their_pass_and_cannot_be_ignored(tiny):
    trainer, (episodes, advantages, bare) = make_trainer(tiny("glm4-moe")), random_batch(0)
    routed = with_random_routes(episodes, reference.load(tiny("glm4-moe")))[0]
    batches = bare, trainable(routed, advantages), bare
    before, replayed, after = (trainer.score(batch).outputs.logprobs for batch in batches)
    assert torch.equal(before, after)
    assert (before - replayed).abs().mean() > 1e-3
    router = trainer._chunks[0].decoder.layers[1].mlp.router
    with (
        mock.patch.object(router, "router_replay", None),
        pytest.raises(RuntimeError, match="ignored the sampler's routes"),
    ):
        trainer.score(batches[1])
