import numpy as np
import pytest
import torch
from transformers import AutoModel, SmolVLMConfig, SmolVLMForConditionalGeneration

from agentic_rl.embodied import load_policy
from tests.support.embodied import FILE, config_of, started
from tests.support.tiny import VOCABULARY, make_tokenizer

pytestmark = pytest.mark.slow
IMAGE_TOKEN = VOCABULARY


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": VOCABULARY + 1, **layers},
        vision_config={"image_size": 32, "patch_size": 4, **layers},
        scale_factor=2,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    SmolVLMForConditionalGeneration(config).save_pretrained(
        folder := tmp_path_factory.mktemp("vlm")
    )
    make_tokenizer().save_pretrained(folder)
    return folder


def vla(model, **values):
    keys = {
        "policy__kind": "vla",
        "policy__model": str(model),
        "policy__image_size": 16,
        "env__count": 4,
    }
    return started(config_of(options={"sees": ["camera", "words"]}, **keys | values))


def test_each_row_is_read_as_transformers_reads_it_alone(model):
    worker, rank = vla(model, env__decisions_per_step=1, env__count=8)
    seen = worker.collect(None, 0, False).transitions.observations
    texts = [row.tobytes().rstrip(b"\0").decode() for row in seen["instruction"]]
    assert len(set(texts)) == 2
    inputs, backbone = rank.controller.inputs(seen), rank.controller.policy.backbone
    reference, found = AutoModel.from_pretrained(model), backbone(inputs)
    for row, text in enumerate(texts):
        ids = torch.tensor(
            [IMAGE_TOKEN] * 4 + make_tokenizer().encode(text, add_special_tokens=False)
        )
        state = backbone.state(inputs["state"][row, None])
        embeds = torch.cat([reference.get_input_embeddings()(ids), state, backbone.queries])
        pixels = (inputs["image/camera"][row].permute(2, 0, 1) / 255 - 0.5) / 0.5
        hidden = reference(
            inputs_embeds=embeds[None], pixel_values=pixels[None, None]
        ).last_hidden_state
        torch.testing.assert_close(
            found[row], torch.nn.functional.layer_norm(hidden[0, -2:], (16,))
        )


@pytest.mark.parametrize("actions", ["tokens", "flow"])
def test_it_clones_trains_and_exports_only_what_it_trained(actions, model, tmp_path):
    cloning = {"path": f"{FILE}:expert", "cloning_steps": 1, "updates_per_step": 2}
    values = {f"demonstrations__{key}": value for key, value in cloning.items()}
    values |= {"algorithm__minibatch_size": 8, "algorithm__epochs_per_batch": 1, "policy__chunk": 2}
    worker, rank = vla(model, policy__actions=actions, env__decisions_per_step=3, **values)
    rank.demonstrate([worker.play(None, 0, [0], "demonstrate").transitions])
    rank.learn(1, [])
    before = rank.weights(1)
    assert rank.learn(2, [worker.collect(before, 0, False).transitions])["logprob_gap/max"] < 1e-4
    adapters = {k: v for k, v in rank.weights(2).arrays.items() if ".vlm." in k}
    assert len(adapters) == 8
    assert all(
        "lora_" in name and (own != before.arrays[name]).any() for name, own in adapters.items()
    )
    rank.export(tmp_path)
    observation = {"position": [0.1, 0.2], "camera": np.ones((16, 16, 3), np.uint8), "words": "go"}
    assert (load_policy(tmp_path).act(observation) == rank.controller.act(observation)).all()


def test_an_action_is_the_middle_of_its_bin(model):
    policy = vla(model, policy__bins=4)[1].controller.policy
    policy.forward = lambda _: 50.0 * torch.eye(4)[[0, 2]][None, None]
    assert policy.act({}).tolist() == policy.sample({}).actions.tolist() == [[[-0.75, 0.25]]]
    assert policy.imitation_loss({}, torch.tensor([[[-1.0, 0.49]]])).item() == 0
    assert policy.imitation_loss({}, torch.tensor([[[-1.0, 1.0]]])).item() == 50
