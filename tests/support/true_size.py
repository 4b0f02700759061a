"""The sizes of published models, as folders with a config and no weights, and dry runs of them."""

from transformers import AutoConfig

from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.devices.selection import DEVICES
from agentic_rl.trainers.dry_run.job import DryJob, groups_of
from tests.support.local import trainer_settings
from tests.support.tiny import make_tokenizer

GIB = 2**30
_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
_QWEN2 = {"model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "head_dim": 128,
}
_A3B = _QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_A22B = _A3B | {"moe_intermediate_size": 1536}
_DEEPSEEK = {  # its other sizes are the defaults of transformers' config
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_QWEN3_5 = {"model_type": "qwen3_5_text"}  # its other sizes are transformers' defaults too
MODELS = {
    "qwen2.5-7b": (_QWEN2, (3584, 18944, 28, 28, 4)),
    "qwen2.5-32b": (_QWEN2, (5120, 27648, 64, 40, 8)),
    "qwen3-8b": (_QWEN3, (4096, 12288, 36, 32, 8)),
    "qwen3-32b": (_QWEN3, (5120, 25600, 64, 64, 8)),
    "qwen3-30b-a3b": (_A3B, (2048, 6144, 48, 32, 4)),
    "qwen3-235b-a22b": (_A22B, (4096, 12288, 94, 64, 4)),
    "qwen3.5-9b": (_QWEN3_5, (4096, 12288, 32, 16, 4)),
    "deepseek-v3": (_DEEPSEEK, (7168, 18432, 61, 128, 128)),
}


def save_config(folder, name, **changes):
    family, sizes = MODELS[name]
    values = family | dict(zip(_NAMES, sizes, strict=True)) | changes
    AutoConfig.for_model(**values).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_job(folder, batch, device="npu", backend="megatron", job=None, **options):
    """With default settings, on 64 GiB of which two processes take 2 each."""
    device = DEVICES[device]
    settings = trainer_settings(device, backend=backend, offloads=device.is_accelerator, **options)
    usual = {"losses": {"policy": PolicyLoss()}, "room_bytes": 60 * GIB}
    return DryJob(folder, settings, batch, **usual | (job or {}))


def groups(count, size, prompt_tokens, reply_tokens):
    return groups_of([(size, prompt_tokens, reply_tokens)] * count)
