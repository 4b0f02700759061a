import pytest
import torch

from agentic_rl.trainers.dry_run.job import CannotRunDryError
from agentic_rl.trainers.dry_run.ledger import Ledger
from agentic_rl.trainers.dry_run.mode import DryMode


@pytest.fixture
def ledger():
    with DryMode(ledger := Ledger()):
        yield ledger


def weights(*shape):
    return torch.empty(shape, device="meta")


def test_a_storage_counts_once_and_only_while_it_lives(ledger):
    x = weights(1000)
    for _ in range(3):  # from the second time on, the shapes come from the cache
        view = (x * 2).add_(1)[:10]
        del view
    assert (ledger.device.live, ledger.device.peak) == (4000, 8000)
    assert ledger.operators == {"mul": 3, "add_": 3}


def test_equal_scalars_of_different_types_give_their_own_dtypes(ledger):
    x = weights(3).long()
    assert [(x * scalar).dtype for scalar in (1, 1.0)] == [torch.long, torch.float]


def test_values_that_follow_from_the_batch_can_be_read(ledger):
    ids = torch.tensor([[3, 0], [5, 7]]).to("meta")
    assert (ids.T + 1)[1].tolist() == [1, 8]
    assert weights(2, 2)[ids > 0].shape == (3,)
    assert ledger.host_reads == 2


def test_no_size_is_guessed_from_computed_values(ledger):
    mask = torch.ones(4, device="meta").mul_(weights(4)) > 0
    with pytest.raises(CannotRunDryError, match="nonzero"):
        mask.nonzero()


def test_a_models_own_code_gets_no_made_up_value(ledger):
    with pytest.raises(CannotRunDryError, match=r"transformers\.models\.new"):
        eval("bool(x.sum())", {"__name__": "transformers.models.new", "x": weights(4)})


def test_a_copy_to_the_host_may_be_larger_than_the_host(ledger):
    assert weights(2**36).cpu().is_cpu
    assert ledger.host.peak == 2**38
