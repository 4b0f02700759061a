import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from agentic_rl.errors import UserError
from agentic_rl.weights.pieces import Piece, Written, open_tensors, write_metadata, write_pieces

WHOLE = torch.arange(24.0).view(6, 4)


def write(folder, *rows):
    written = Written()
    for rank, (start, stop) in enumerate(rows):
        piece = Piece("w", (6, 4), (start, 0), WHOLE[start:stop])
        written.add(write_pieces([piece], folder, f"__{rank}_"))
    write_metadata(folder, written)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_loader_reads_the_folder(tmp_path):
    write(tmp_path, (0, 1), (1, 6))
    dcp.load(state := {"w": torch.zeros(6, 4)}, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(state["w"], WHOLE)
    assert torch.equal(open_tensors(tmp_path)["w"], WHOLE)


def test_a_piece_reads_only_the_files_that_have_it(tmp_path):
    write(tmp_path, (0, 2), (2, 4), (4, 6))
    (tmp_path / "__0_0.distcp").unlink()
    files = open_tensors(tmp_path)
    files.fill([piece := Piece("w", (6, 4), (3, 1), torch.zeros(2, 2))])
    assert torch.equal(piece.values, WHOLE[3:5, 1:3])
    with pytest.raises(UserError, match=r"cannot be read as weights: .*__0_0\.distcp"):
        files["w"]


@pytest.mark.parametrize("rows", [[(0, 5)], [(0, 6), (0, 6)], [(0, 4), (3, 6)]])
def test_pieces_that_leave_a_gap_or_overlap_are_refused(tmp_path, rows):
    with pytest.raises(ValueError, match="do not make up the whole"):
        write(tmp_path, *rows)


def test_metadata_that_names_other_classes_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Path("a")))
    with pytest.raises(UserError, match=r"names pathlib.*which no checkpoint needs"):
        open_tensors(tmp_path)
