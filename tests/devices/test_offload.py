import torch

from agentic_rl.devices.offload import Offload


def test_views_can_be_read_while_away_and_are_whole_again_after():
    buffer, memory = torch.arange(12.0), Offload()
    view = buffer[2:8].view(2, 3).T
    for _ in range(2):
        expected = view.add_(1).clone()
        memory.move_to_host([buffer, view])
        assert buffer.untyped_storage().nbytes() == 0
        assert torch.equal(memory.readable(view), expected)
        memory.restore()
        assert torch.equal(view, expected)
        assert view.data_ptr() == buffer[2:].data_ptr()


def test_what_is_discarded_comes_back_as_room():
    tensor, memory = torch.ones(5), Offload()
    memory.discard([tensor, tensor])
    assert tensor.untyped_storage().nbytes() == 0
    memory.restore()
    assert tensor.fill_(2).sum() == 10
