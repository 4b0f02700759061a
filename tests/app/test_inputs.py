import pytest
import torch

from agentic_rl.app.build import cluster_plan
from agentic_rl.app.model_inputs import open_model
from agentic_rl.app.setup import set_up
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.config.load import load_job
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.samplers.reply import ReplyRules
from tests.support.folders import as_base_model, edit, edit_weights
from tests.support.jobs import load_config, write_job
from tests.support.tiny import CHATML


def opened(folder, keys=(), downloads_weights=True):
    job = write_job(folder.parent, folder)
    config = load_config(job, [f"{key}={value}" for key, value in dict(keys).items()])
    return open_model(config, is_plugin=False, downloads_weights=downloads_weights)


def test_yarn_extends_the_context(model_copy):
    edit(model_copy / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    assert opened(model_copy).context_tokens == 8192
    with pytest.raises(UserError, match="is 8193; the model allows 8192"):
        opened(model_copy, {"rollout.max_context_tokens": 8193})


def test_frequencies_that_follow_the_batch_are_not_reached(model_copy):
    edit(model_copy / "config.json", rope_scaling={"type": "dynamic", "factor": 4.0})
    assert opened(model_copy, {"trainer.backend": "hf"}).context_tokens == 2048
    with pytest.raises(UserError, match=r"past 2048 tokens.*rotary"):
        opened(model_copy, {"trainer.backend": "hf", "rollout.max_context_tokens": 2049})


def test_a_job_can_be_checked_without_weights_but_not_with_damaged_ones(model_copy):
    (model_copy / "model.safetensors").write_text("cut short")
    with pytest.raises(UserError, match="cannot be read as weights"):
        opened(model_copy, downloads_weights=False)
    (model_copy / "model.safetensors").unlink()
    assert opened(model_copy, downloads_weights=False).context_tokens == 2048
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        opened(model_copy)


@pytest.mark.parametrize("is_own", [True, False])
def test_agent_and_sampler_stop_a_base_model_at_its_templates_end(model_copy, tmp_path, is_own):
    as_base_model(model_copy)
    file = model_copy / "chat_template.jinja"
    keys = {} if is_own else {"model.chat_template": file.rename(tmp_path / "template.jinja")}
    model = opened(model_copy, keys)
    codec = model.policy(None).codec
    assert codec.tokenizer.chat_template == CHATML
    assert ReplyRules.read(model_copy, 99, model.template).ends == {0, 2}
    assert codec.decode_reply([50, 2]).ending == "<|im_end|>"


def test_an_end_that_is_no_token_is_named(model_copy, capsys):
    file = model_copy / "chat_template.jinja"
    file.write_text(CHATML.replace("im_end", "eot_id"))
    opened(model_copy)
    assert "ends a turn with <|eot_id|>" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"model\.chat_template: .* with <\|eot_id\|>"):
        opened(model_copy, {"model.chat_template": file})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", r"generation_config\.json cannot be read"),
        ("[2]", "must hold a JSON object"),
        ('{"eos_token_id": "</s>"}', "eos_token_id must be token ids"),
        ('{"eos_token_id": [2, 999]}', "id 999 ends a turn, but the model has 330 ids"),
    ],
)
def test_a_bad_generation_config_is_refused(model_copy, text, message):
    (model_copy / "generation_config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        opened(model_copy)


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), (b"\xff", "cannot be read")]
)
def test_a_bad_template_file_is_refused(model_copy, tmp_path, content, message):
    (file := tmp_path / "template.jinja").write_bytes(content)
    with pytest.raises(UserError, match=rf"model\.chat_template: .*template\.jinja {message}"):
        opened(model_copy, {"model.chat_template": file})


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_adapter_is_refused_with_the_remedy(model_copy, is_alone):
    (model_copy / "adapter_config.json").write_text("{}")
    if is_alone:
        (model_copy / "config.json").unlink()
    with pytest.raises(UserError, match=r"holds a PEFT adapter.*merge_and_unload"):
        opened(model_copy, downloads_weights=False)


def test_only_the_hf_trainer_takes_tensors_that_the_model_does_not_use(model_copy):
    edit_weights(model_copy, {"v_head.weight": torch.zeros(3)})
    assert opened(model_copy, {"trainer.backend": "hf"}).folder == model_copy
    with pytest.raises(UserError, match=r"has no place for 1 tensor.*v_head"):
        opened(model_copy, downloads_weights=False)


def test_a_file_that_only_vllm_would_load_is_refused(model_copy):
    (model_copy / "old.safetensors").write_bytes((model_copy / "model.safetensors").read_bytes())
    assert opened(model_copy, {"rollout.backend": "embedded"}).folder == model_copy
    with pytest.raises(UserError, match=r"vLLM would load .*old\.safetensors"):
        opened(model_copy, {"rollout.backend": "vllm"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "scores text and writes none"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
        ({"hidden_size": "wide"}, r"config\.json cannot be read"),
        ({"rope_scaling": {"type": "yarn"}}, r"config\.json cannot be read"),
        ({"num_hidden_layers": 3}, r"lacks 9 tensor.*layers\.2"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused(model_copy, keys, message):
    edit(model_copy / "config.json", **keys)
    with pytest.raises(UserError, match=message):
        opened(model_copy, {"trainer.backend": "hf"})


def test_text_must_survive_template_and_tokenizer_before_a_run(model_copy):
    with pytest.raises(UserError, match=r"model\.tool_format is hermes, but"):
        opened(model_copy, {"model.tool_format": "hermes"})
    edit(model_copy / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(UserError, match="tokenizer loses text"):
        opened(model_copy)
    edit(model_copy / "tokenizer.json", normalizer=None)
    (model_copy / "chat_template.jinja").write_text(CHATML.replace("m.content", "m.text"))
    with pytest.raises(UserError, match="leaves out the user message"):
        opened(model_copy)


def test_the_sampler_and_the_exporting_trainer_get_the_jobs_template(tiny, tmp_path):
    (tmp_path / "template.jinja").write_text(CHATML)
    keys = [
        f"model.chat_template={tmp_path}/template.jinja",
        "model.chat_template_kwargs={think: false}",
    ]
    job = load_job(write_job(tmp_path, tiny()), keys)
    plan = cluster_plan(set_up(job, AvailableDevices(DEVICES["cpu"], None)))
    expected = TemplateChoice(CHATML, {"think": False})
    assert plan.sampler.template == plan.trainer.template == expected
