"""A tiny model that has been taught to call a tool, as a random one never would."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import PLAIN, make_tokenizer, save_model

STEPS = 300


def save_shouting_model(folder):
    """It calls `shout`, and after a result it answers with a few letters."""
    save_model(folder, "llama", hidden_size=64)
    model = AutoModelForCausalLM.from_config(AutoModelForCausalLM.from_pretrained(folder).config)
    (tokenizer := make_tokenizer(PLAIN)).save_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    # At a constant rate, the last steps can undo the lesson, depending on the processor's rounding.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        noise = "".join(map(chr, torch.randint(32, 123, [int(torch.randint(150, []))]).tolist()))
        system = f"<|im_start|>system\n{noise}<|im_end|>\n"
        turns = [("hi?", "<shout>a</shout>"), ("Result: A", "x" * int(torch.randint(1, 6, [])))]
        ids, labels = tokenizer.encode(system), [-100] * len(tokenizer.encode(system))
        for question, reply in turns:
            prompt = tokenizer.encode(
                f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            )
            answer = tokenizer.encode(f"{reply}<|im_end|>\n")
            ids, labels = ids + prompt + answer, labels + [-100] * len(prompt) + answer
        model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder
