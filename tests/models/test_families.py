import pytest

from agentic_rl.models.registry import family_of, read_architecture
from agentic_rl.weights.hf_folder import WeightFiles
from tests.support.tiny import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_they_are_those_that_transformers_saves(tiny, family):
    saved = {name: tuple(tensor.shape) for name, tensor in WeightFiles(tiny(family)).items()}
    assert family_of(read_architecture(tiny(family))).hf_shapes() == saved
