"""Both trainers score the distribution that a schema left to the sampler."""

from dataclasses import replace

import pytest
import torch

from agentic_rl.algorithms.losses import Divergence, PolicyLoss
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers import head
from tests.support import reference, schemas
from tests.support.batches import LOSS, trainable
from tests.support.episodes import episode, turn
from tests.support.local import gradients, make_trainer
from tests.support.ranks import on_ranks
from tests.support.schemas import ANSWERS, END
from tests.support.tiny import make_tokenizer

BEGUN, HINT, ADVANTAGES = '{"a": "th', [20, 21], [1.0, -0.6]


def bound(context, text, parent=None, begun=""):
    ids = make_tokenizer().encode(text.removeprefix(begun)) + [END] * (text in ANSWERS)
    free = turn(context, ids, parent, temperature=0.7)
    settings = replace(free.settings, constraint=schemas.constraint(begun=begun))
    return replace(free, settings=settings)


def episodes(hint=()):
    """Free, untrained, prefilled and cut-off replies, in a row and on a branch."""
    first = episode(
        turn([5, 6, *hint], [7, 325], temperature=0.7),
        replace(bound([9], ANSWERS[3], 0), train=False),
        bound([10], ANSWERS[7], 1, BEGUN),
        turn([11], [12, 13], 2),
        bound([14], ANSWERS[20], 0),
    )
    return [first, episode(bound([5, *hint], ANSWERS[11][:12]))]


def by_transformers(model, hint=()):
    """For each trained turn: its advantage, its ids and its distributions."""
    for advantage, one in zip(ADVANTAGES, episodes(hint), strict=True):
        for index, each in enumerate(one.turns):
            constraint, ids = each.settings.constraint, each.sampled_ids
            begun = constraint and schemas.spelled(constraint.begun_ids)
            prompt, temperature = reference.prompt_of(one.turns, index), each.settings.temperature
            if each.train:
                found = schemas.distributions(model, prompt, ids, temperature, begun)
                yield advantage, torch.tensor(ids), found


def passes(folders, **options):
    head.CHUNK_LOGITS, usual = 1500, head.CHUNK_LOGITS  # so some chunks have no allowed token
    try:
        trainer, teacher = (make_trainer(folder, **options) for folder in folders)
        batch = trainable(episodes(), ADVANTAGES)
        results = [tuple(trainer.forward_backward(batch, LOSS).outputs), gradients(trainer)]
        if len(set(folders)) > 1:
            student = make_trainer(folders[0], **options)
            batch = replace(
                trainable(episodes(), [1.0] * 2), teacher_rows=to_batch(episodes(HINT)).rows
            )
            outputs = student.forward_backward(batch, PolicyLoss(Divergence()), teacher).outputs
            results += [outputs.divergence, gradients(student)]
        return results
    finally:
        head.CHUNK_LOGITS = usual


def expected(folders):
    model, student, teacher = map(reference.load, (folders[0], *folders))
    turns = list(by_transformers(model))
    logprobs = torch.cat([each.log_prob(ids) for _, ids, each in turns])
    entropy = torch.cat([each.entropy() for *_, each in turns])
    advantages = torch.tensor([advantage for advantage, ids, _ in turns for _ in ids])
    (-advantages * logprobs - LOSS.entropy_coef * entropy).mean().backward()
    results = [(logprobs, entropy), reference.gradients(model)]
    if len(set(folders)) > 1:
        s = torch.cat([each.probs for *_, each in by_transformers(student)])
        t = torch.cat([each.probs for *_, each in by_transformers(teacher, HINT)]).detach()
        s, t = (p.where(t > 0, 1.0) for p in (s, t))  # a banned token then adds 0
        divergence = (s * (2 * s / (s + t)).log() + t * (2 * t / (s + t)).log()).sum(1) / 2
        divergence.mean().backward()
        results += [divergence, reference.gradients(student)]
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "family", "split"),
    [
        ("megatron", "llama", None),
        ("hf", "llama", None),
        ("hf", "gemma2", None),  # its head makes whole logits, and cannot be distilled
        ("megatron", "llama", Parallelism(tensor=2, context=2, sequence=True)),
    ],
)
def test_outputs_and_gradients_equal_masked_full_logits(tiny, backend, family, split):
    folders = tiny(family, seed=0), tiny(family, seed=int(family == "llama"))

    def work():
        return passes(folders, backend=backend, parallelism=split or Parallelism())

    found = on_ranks(split, work) if split else work()
    torch.testing.assert_close(found, expected(folders), atol=1e-5, rtol=0)


def test_a_reply_that_its_schema_forbids_is_not_scored(tiny):
    with pytest.raises(ValueError, match="where its schema forbids it"):
        make_trainer(tiny()).score(to_batch([episode(bound([5], '{"a": 1}'))]))


def test_without_a_schema_no_tokenizer_is_read(tiny):
    trainer = make_trainer(tiny())
    trainer.score(to_batch([episode()]))
    assert "vocabulary" not in vars(trainer._grammars)
