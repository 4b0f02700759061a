import pytest
import torch

from agentic_rl.cli.check.memory import _trainer_state
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings, TrainerSettings
from agentic_rl.weights.architecture import read_architecture
from tests.support.local import CPU, make_trainer
from tests.support.tiny import save_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_the_state_is_what_a_real_trainer_holds(tmp_path, family, dtype):
    folder = save_model(tmp_path, family, vocab_size=512, hidden_size=128)
    trainer = make_trainer(folder, dtype=dtype)
    parameters = list(trainer._shards.parameters.values())
    tensors = [*parameters, *(p.main_grad for p in parameters), *trainer._state.tensors()]
    held = sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})
    settings = TrainerSettings(ComputeSettings(CPU, dtype), AdamSettings(), False, False, False)
    assert _trainer_state(read_architecture(folder), settings)[1] == pytest.approx(held, rel=0.02)
