"""Plain transformers, one sequence at a time. Nothing here imports agentic_rl."""

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def as_stored(tensors):
    """Tensors under a checkpoint's names: in memory, a layer's experts are stacked."""
    stored = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind == "gate_up_proj":
            for expert, (gate, up) in enumerate(tensor.unflatten(1, (2, -1))):
                stored[f"{module}.{expert}.gate_proj.weight"] = gate
                stored[f"{module}.{expert}.up_proj.weight"] = up
        elif kind == "down_proj":
            stored |= {f"{module}.{e}.down_proj.weight": down for e, down in enumerate(tensor)}
        else:
            stored[name] = tensor
    return stored


def gradients(model):
    return as_stored({name: parameter.grad for name, parameter in model.named_parameters()})


def score(model, context, sampled, temperature):
    """The log-prob and the entropy at each sampled token."""
    logits = model(torch.tensor([context + sampled])).logits[0, len(context) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(sampled)), distribution.entropy()


def prompt_of(turns, index):
    """All the ids that a turn's record says the model saw."""
    turn = turns[index]
    if turn.parent is None:
        return list(turn.context_ids)
    return prompt_of(turns, turn.parent) + turns[turn.parent].sampled_ids + turn.context_ids


def score_episode(model, episode):
    scores = [
        score(model, prompt_of(episode.turns, i), turn.sampled_ids, turn.settings.temperature)
        for i, turn in enumerate(episode.turns)
    ]
    return tuple(torch.cat(parts) for parts in zip(*scores, strict=True))


def grpo_advantages(groups):
    rewards = [torch.tensor([e.reward for e in group.episodes]).double() for group in groups]
    return torch.cat([(r - r.mean()) / (r.std() + 1e-6) for r in rewards]).tolist()


def grpo_loss(model, episodes, advantages, old, frozen=None, kl_coef=0.0, entropy_coef=0.0):
    """Token-mean PPO with clipping at 0.2. `old` and `frozen` are models."""
    losses = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        logprobs, entropy = score_episode(model, episode)
        ratio = (logprobs - score_episode(old, episode)[0].detach()).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if kl_coef:
            gap = score_episode(frozen, episode)[0].detach() - logprobs
            loss = loss + kl_coef * (gap.exp() - gap - 1).clamp(max=10)
        losses.append(loss - entropy_coef * entropy)
    return torch.cat(losses).mean()
