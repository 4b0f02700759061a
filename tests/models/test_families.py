import pytest

from agentic_rl.models.architecture import read_architecture
from agentic_rl.models.llama import hf_shapes
from agentic_rl.weights.hf_folder import WeightFiles
from tests.support.tiny import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_they_are_those_that_transformers_saves(tiny, family):
    saved = {name: tuple(tensor.shape) for name, tensor in WeightFiles(tiny(family)).items()}
    assert hf_shapes(read_architecture(tiny(family))) == saved
