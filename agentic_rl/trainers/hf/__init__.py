"""A trainer for any of transformers' language models, under FSDP2, with or without LoRA."""
