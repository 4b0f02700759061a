import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.weights.export import with_rest_of, write_policy_files
from agentic_rl.weights.hf_folder import write_weights
from tests.support import reference
from tests.support.batches import train
from tests.support.folders import as_base_model, edit, edit_weights
from tests.support.local import make_trainer
from tests.support.tiny import CHATML, PLAIN

CHAT = [{"role": "user", "content": "the question is 12"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def export(model_copy, tmp_path):
    def write(folder=tmp_path / "export", dtype=torch.float32, **template):
        write_policy_files(model_copy, folder, dtype, TemplateChoice(**template))
        return folder

    return write


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def rendered(folder, **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, tokenize=False, **options
    )


@pytest.mark.parametrize("prefix", ["model.", ""])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_each_stored_tensor_is_there_under_its_name(model_copy, model_type, prefix):
    edit(model_copy / "config.json", model_type=model_type)
    start = load_file(file := model_copy / "model.safetensors")
    save_file({prefix + n.removeprefix("model."): t for n, t in start.items()}, file)
    extra = {"mtp.fc.weight": torch.randn(3, dtype=torch.float16)}
    edit_weights(model_copy, extra | {"lm_head.weight": start["model.embed_tokens.weight"]})
    trained = ((name, tensor + 1) for name, tensor in start.items())
    exported = list(with_rest_of(model_copy, trained))
    expected = {name: tensor + 1 for name, tensor in load_file(file).items()} | extra
    assert len(exported) == len(expected)
    torch.testing.assert_close(dict(exported), expected, atol=0, rtol=0)


def test_every_file_is_kept_but_for_old_weights(model_copy, export):
    kept = ["LICENSE", "README.md", "modeling.py", "assets/a.png", "value_head.safetensors"]
    put(model_copy, dict.fromkeys([*kept, "additional_chat_templates/tool_use.jinja"], "text"))
    expected = contents(model_copy)
    old = ["pytorch_model.bin", "consolidated.safetensors", "optimizer.pt", "model.Q4.gguf"]
    others = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors", "original/a.pth"]
    put(model_copy, dict.fromkeys([*old, *others, ".git/HEAD", ".env", "run/config.yaml"], "x"))
    found = contents(export(model_copy / "run/export"))
    assert json.loads(found.pop("config.json")) == json.loads(expected.pop("config.json"))
    del expected["model.safetensors"]
    assert found == expected


def test_every_part_of_the_config_has_the_new_type(model_copy, export):
    edit(model_copy / "config.json", torch_dtype="float32", vision_config={"dtype": "float32"})
    assert "float32" not in (export(dtype=torch.bfloat16) / "config.json").read_text()


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_models_export_stops_at_the_end_of_its_turn(
    model_copy, export, has_generation_config
):
    as_base_model(model_copy)
    edit(model_copy / "config.json", pad_token_id=1)
    edit(model_copy / "generation_config.json", pad_token_id=1)
    if not has_generation_config:
        (model_copy / "generation_config.json").unlink()
    folder = export()
    write_weights(load_file(model_copy / "model.safetensors").items(), folder)
    for config in (
        GenerationConfig.from_pretrained(folder),
        reference.load(folder).generation_config,
    ):
        assert (config.eos_token_id, config.pad_token_id) == ([0, 2], 1)


def test_the_jobs_template_replaces_every_other(model_copy, export):
    edit(model_copy / "tokenizer_config.json", chat_template="OLD")
    names = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    put(
        model_copy, dict.fromkeys(names, "OLD") | {"chat_template.json": '{"chat_template": "OLD"}'}
    )
    folder = export(text=PLAIN + "你好")
    assert AutoTokenizer.from_pretrained(folder).chat_template == PLAIN + "你好"
    assert not any(b"OLD" in content for content in contents(folder).values())


def test_the_jobs_options_become_the_defaults_of_each_template(model_copy, export):
    macro = "\n  {% macro show() %}{{ style }}{% endmacro %}{{ show() }}"
    template = macro + "{% if think is defined and think is false %}no{% endif %}" + CHATML
    named = {"additional_chat_templates/tool_use.jinja": "  {% if tools %}T{% endif %}" + template}
    put(model_copy, {"chat_template.jinja": template} | named)
    options = {"think": False, "style": {"a": [None, 1.5, "'\"\\ {% 你\n"]}}
    folder = export(kwargs=options)
    for tools in (None, TOOLS):
        assert rendered(folder, tools=tools) == rendered(model_copy, tools=tools, **options)
        assert rendered(folder, tools=tools) != rendered(model_copy, tools=tools)
    assert rendered(folder, think=True, style="") == rendered(model_copy)


def test_a_tokenizer_class_that_the_policy_did_not_use_is_replaced(tiny, model_copy, export):
    edit(model_copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    folder = export()
    assert "Llama" not in (folder / "tokenizer_config.json").read_text()
    ours, right = (
        AutoTokenizer.from_pretrained(f).encode("the answer is") for f in (folder, tiny())
    )
    assert ours == right


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "family", "extra"),
    [("megatron", "llama", "lm_head.weight"), ("hf", "qwen3.5", "mtp.fc.weight")],
)
def test_a_trainers_export_has_every_tensor_and_the_template(
    tiny, tmp_path, backend, family, extra
):
    source, folder = shutil.copytree(tiny(family), tmp_path / "source"), tmp_path / "export"
    embedding = "model.embed_tokens.weight"
    [name] = (n for n in load_file(source / "model.safetensors") if "embed_tokens" in n)
    edit_weights(source, {extra: load_file(source / "model.safetensors")[name]})
    trainer = make_trainer(source, backend=backend, template=TemplateChoice(PLAIN))
    trained = train(trainer, [0])[embedding]
    trainer.export(folder)
    old, new = (load_file(place / "model.safetensors") for place in (source, folder))
    assert new.keys() == old.keys()
    assert torch.equal(new[name], trained)
    assert not torch.equal(new[name], old[name])
    assert torch.equal(new[extra], trained if backend == "megatron" else old[extra])
    assert AutoTokenizer.from_pretrained(folder).chat_template == PLAIN
