"""A sampler from outside the package: transformers' forward pass, with no cache and no filters."""

import asyncio

import torch
from transformers import AutoModelForCausalLM

from agentic_rl import SamplerBackend
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.samplers.reply import GrowingReply, ReplyRules


class Plain(SamplerBackend):
    async def open(self, folder):
        return PlainSampler(folder, self.settings)


class PlainSampler:
    is_dead = False

    def __init__(self, folder, settings):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=settings.dtype)
        self.rules = ReplyRules.read(folder, settings.context_tokens, settings.template)
        self.version, self.awake = 0, asyncio.Event()
        self.model.requires_grad_(False)
        self.awake.set()

    async def sample(self, request):
        reply = GrowingReply(request, self.rules)
        generator = torch.Generator().manual_seed(request.seed)
        await self.awake.wait()
        while not reply.finish_reason:
            logits = self.model(torch.tensor([reply.tokens])).logits[:, -1]
            [logits] = TokenMasks.of([reply.mask()]).apply_(logits)
            logprobs = (logits / request.settings.logprob_temperature).log_softmax(0)
            drawn = torch.multinomial(logprobs.exp(), 1, generator=generator)
            token = int(drawn if request.settings.temperature else logprobs.argmax())
            reply.append(token, float(logprobs[token]), self.version)
        return reply.result()

    async def connect(self, transport, first_receiver):
        self.receiver = transport.open_receiver(first_receiver)

    async def pause(self):
        self.awake.clear()

    sleep = close = pause

    async def begin_update(self):
        self.stale = dict(self.model.named_parameters())

    async def load(self, metas):
        for name, tensor in metas[0].receive(self.receiver).items():
            self.stale.pop(name).copy_(tensor)

    async def finish_update(self, version):
        assert not self.stale
        self.version = version

    async def wake(self):
        self.awake.set()
