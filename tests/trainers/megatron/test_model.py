import json
import shutil

import pytest

from agentic_rl.errors import UserError
from tests.support.local import make_frozen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks 9 tensor\(s\), such as model.layers.2"),
        ({"num_hidden_layers": 1}, r"has no place for 9 tensor\(s\), such as model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks 1 tensor.*lm_head.weight"),
        ({"vocab_size": 400}, r"embed_tokens.weight has shape \[330, 32\].*\[400, 32\]"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tiny, tmp_path, change, message):
    config = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        make_frozen(config.parent)
