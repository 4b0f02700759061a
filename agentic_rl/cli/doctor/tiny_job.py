"""A job on a tiny random model, so that the self-test downloads nothing."""

from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from agentic_rl.core.episode import Task

_VOCABULARY = 1024
# Small, but in the shapes that fused kernels are written for.
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
}
QWEN2 = {"model_type": "qwen2"}
QWEN3 = {"model_type": "qwen3", "tie_word_embeddings": True}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
}


async def unused_agent(task: Task, chat: Any) -> float:
    """A job needs one, but the checks talk to the samplers themselves."""
    raise NotImplementedError


def write_job(folder: Path, architecture: dict[str, Any]) -> Path:
    _save_model(folder / "model", architecture)
    (folder / "tasks.jsonl").write_text('{"task": 1}\n')
    config = {
        "model": {"path": "model"},
        "data": {"train": "tasks.jsonl"},
        "agent": {"path": f"{__name__}:{unused_agent.__name__}"},
        "rollout": {"memory_fraction": 0.2},
        "trainer": {"max_grad_norm": None},
        "cluster": {"sync_bucket_mib": 2},
        "run": {"dir": "."},
    }
    (file := folder / "self-test.yaml").write_text(yaml.safe_dump(config))
    return file


@torch.no_grad()
def _save_model(folder: Path, architecture: dict[str, Any]) -> None:
    disable_progress_bar()
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_SIZES, **architecture))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        # With a decisive router, the expert that rounding can drop has almost no share.
        spread = 0.3 if name.endswith("mlp.gate.weight") else 0.05
        parameter.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)  # the same weights in either precision
    words = models.WordLevel({f"<{token}>": token for token in range(_VOCABULARY)}, "<0>")
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), eos_token="<9>", chat_template="{{ messages }}"
    ).save_pretrained(folder)
