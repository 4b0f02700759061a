from itertools import pairwise

import pytest
import torch

from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.models.registry import read_architecture
from agentic_rl.trainers.megatron.placement import Placement
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.pieces import read_pieces
from tests.support.local import make_frozen
from tests.support.tiny import FAMILIES, save_model


def stretches(placement, shard):
    """As three data-parallel ranks would own them, with cuts inside rows."""
    flat, cuts = shard.view(-1), (0, 1, shard.numel() // 2 + 1, shard.numel())
    return [p for a, b in pairwise(cuts) for p in placement.pieces(flat[a:b], a)]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_shards_are_read_in_pieces_and_write_each_value_once(tmp_path, family, ranks):
    folder = save_model(tmp_path, family, vocab_size=331)
    layout, files = McoreLayout(read_architecture(folder), ranks), WeightFiles(folder)
    for name in make_frozen(folder)._shards.parameters:
        sums = {part: torch.zeros_like(files[part]) for part in layout.hf_names(name)}
        for rank in range(ranks):
            shard = layout.shard(name, files, rank).contiguous()
            where, read = (layout, name, tuple(shard.shape), rank), torch.empty_like(shard)
            read_pieces(files, stretches(Placement.to_read(*where), read.fill_(torch.nan)))
            assert torch.equal(read, shard), name
            for piece in stretches(Placement.to_write(*where), shard):
                assert piece.shape == sums[piece.name].shape
                block = zip(piece.offsets, piece.values.shape, strict=True)
                sums[piece.name][tuple(slice(a, a + n) for a, n in block)] += piece.values
        assert all(torch.equal(total, files[part]) for part, total in sums.items()), name
