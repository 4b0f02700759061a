"""Qwen3.5 and Qwen3-Next over a forest, against plain transformers row by row."""

import random
from dataclasses import replace

import pytest
import torch

from agentic_rl.core.sampling import Image
from agentic_rl.weights.images import ImageProcessor
from tests.support import reference
from tests.support.batches import LOSS, trainable
from tests.support.delta_nets import (
    DELTA_NETS,
    IMAGE,
    VISION_END,
    VISION_START,
    load_plain,
    save_delta_net,
)
from tests.support.episodes import episode, turn
from tests.support.local import gradients, make_trainer

pytestmark = pytest.mark.slow


def assert_same_gradients(trainer, model):
    learning = {n: p.grad for n, p in model.named_parameters() if ".visual." not in n}
    assert all(g.abs().max() > 1e-4 for n, g in learning.items() if "linear_attn" in n)
    torch.testing.assert_close(gradients(trainer), reference.as_stored(learning), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", DELTA_NETS)
def test_branches_continue_their_parents_state_and_window(tmp_path, kind):
    trunk = random.Random(0).choices(range(3, 200), k=150)
    # Within a row's first window, one after another, on either side of a chunk, and off a branch.
    prompts = [trunk[:length] for length in (1, 2, 63, 64, 65, 131, 150)]
    prompts += [[*trunk[:65], 204, 210], [*trunk[:65], 204, 210, 208], [250, *trunk[:70]]]
    episodes = [episode(turn(prompt, [200 + n, 9, 8, 7])) for n, prompt in enumerate(prompts)]
    advantages = torch.linspace(-1, 2, len(episodes)).tolist()
    model = load_plain(save_delta_net(tmp_path, kind))
    reference.grpo_loss(model, episodes, advantages, old=model, entropy_coef=0.05).backward()
    expected = torch.cat([reference.score_episode(model, one)[0] for one in episodes])

    trainer = make_trainer(tmp_path, backend="hf", min_shared_tokens=1, recompute="moe" in kind)
    done = trainer.forward_backward(trainable(episodes, advantages), LOSS)

    assert done.computed_tokens == 150 + 71 + 2 + 10 * 3
    torch.testing.assert_close(done.outputs.logprobs, expected, atol=1e-5, rtol=0)
    assert_same_gradients(trainer, model)


def test_rows_with_equal_ids_keep_their_own_images(tmp_path, monkeypatch):
    model = load_plain(save_delta_net(tmp_path, "qwen3_5"))
    text = list(range(3, 30))
    prompt, reply = [*text, VISION_START, *[IMAGE] * 6, VISION_END, 5], [6, 7, 8]
    pictures = {Image(bytes([n]), "{}"): torch.randn(24, 96) for n in range(2)}

    def processed(image, ids):
        return {
            "pixel_values": pictures[image],
            "image_grid_thw": torch.tensor([[1, 4, 6]]),
            "mm_token_type_ids": (ids == IMAGE).long(),
        }

    # Qwen's own processor needs torchvision.
    monkeypatch.setattr(
        ImageProcessor, "inputs", lambda _, own, ids: processed(*own, ids) if own else {}
    )
    ids = torch.tensor([prompt + reply])
    logits = [model(ids, **processed(image, ids)).logits[0, -4:-1] for image in pictures]
    expected = [own.log_softmax(1)[range(3), reply] for own in logits]
    expected += [reference.score(model, [*text, last], reply, 1.0)[0] for last in (40, 41)]
    torch.cat(expected).mean().backward()
    turns = [replace(turn(prompt, reply), images=(image,)) for image in pictures]
    turns += [turn([*text, last], reply) for last in (40, 41)]
    batch = trainable([episode(turns[n]) for n in (2, 0, 1, 3)], [1.0] * 4)

    trainer = make_trainer(tmp_path, backend="hf")
    done = trainer.forward_backward(batch, lambda outputs, _: outputs.logprobs)

    in_order = torch.cat([expected[n] for n in (2, 0, 1, 3)])
    torch.testing.assert_close(done.outputs.logprobs, in_order, atol=1e-5, rtol=0)
    assert done.computed_tokens == 2 * 38 + 27 + 2 * 3
    assert trainer.share.batch_work.tokens >= done.computed_tokens
    assert_same_gradients(trainer, model)
