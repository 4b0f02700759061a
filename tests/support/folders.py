"""Changing a copy of a model folder."""

import json

from safetensors.torch import load_file, save_file


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, changes):
    """None removes a tensor."""
    file = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in (load_file(file) | changes).items() if t is not None}
    save_file(tensors, file, {"format": "pt"})


def as_base_model(folder):
    """Only the end of a document is listed as an end, and not the template's <|im_end|>."""
    edit(folder / "config.json", eos_token_id=0)
    edit(folder / "generation_config.json", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
