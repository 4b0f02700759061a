from dataclasses import replace

import pytest
import torch

from agentic_rl.algorithms.losses import Divergence, PolicyLoss
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers import head
from tests.support import reference
from tests.support.batches import trainable
from tests.support.episodes import episode, turn
from tests.support.local import gradients, make_trainer
from tests.support.ranks import on_ranks

ROWS = [([5, 6], [7, 8, 9]), ([5, 6], [10]), ([11], [12, 13])]
HINT = [20, 21, 22]


def distil(student, teacher, **options):
    head.CHUNK_LOGITS, usual = 500, head.CHUNK_LOGITS
    batch = trainable([episode(turn(a, b, temperature=0.7)) for a, b in ROWS], [1.0] * 3)
    rows = to_batch([episode(turn(a + HINT, b)) for a, b in ROWS]).rows
    trainer, teacher = (make_trainer(folder, **options) for folder in (student, teacher))
    result = trainer.forward_backward(
        replace(batch, teacher_rows=rows), PolicyLoss(Divergence()), teacher
    )
    head.CHUNK_LOGITS = usual
    return result.outputs.divergence, gradients(trainer)


@pytest.mark.parametrize(
    ("backend", "split"),
    [
        ("megatron", None),
        ("hf", None),
        pytest.param(
            "megatron", Parallelism(tensor=2, pipeline=2, sequence=True), marks=pytest.mark.slow
        ),
        pytest.param("megatron", Parallelism(context=2, data=2), marks=pytest.mark.slow),
        pytest.param("hf", Parallelism(data=2), marks=pytest.mark.slow),
    ],
)
def test_value_and_gradient_equal_the_definition(tiny, backend, split):
    def probabilities(model, context, sampled):
        logits = model(torch.tensor([context + sampled])).logits[0, len(context) - 1 : -1]
        return (logits / 0.7).softmax(-1)

    folders = tiny(), tiny(seed=1)
    student, teacher = map(reference.load, folders)
    s = torch.cat([probabilities(student, a, b) for a, b in ROWS])
    t = torch.cat([probabilities(teacher, a + HINT, b) for a, b in ROWS]).detach()
    expected = (s * (2 * s / (s + t)).log() + t * (2 * t / (s + t)).log()).sum(1) / 2
    expected.mean().backward()

    def work():
        layout = {"parallelism": split or Parallelism(), "micro_batch_tokens": 6}
        return distil(*folders, backend=backend, **layout)

    values, found = on_ranks(split, work) if split else work()
    torch.testing.assert_close(values, expected.detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found, reference.gradients(student), atol=1e-5, rtol=0)
