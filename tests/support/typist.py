"""A sampler that tells its listener of each token of another's reply."""

import asyncio
import threading
from dataclasses import replace

from agentic_rl.core.sampling import SampledToken


class Typist:
    """With `holds`, it stops before a reply's last token until the test sets `released`."""

    def __init__(self, sampler, holds=False):
        self.sampler, self._holds = sampler, holds
        self.released, self.cancelled = threading.Event(), threading.Event()
        self.typed = threading.Event()  # all but that token

    async def sample(self, request):
        sample = await self.sampler.sample(request)
        try:
            for place, id in enumerate(sample.ids if request.listener else ()):
                while self._holds and place == len(sample.ids) - 1 and not self.released.is_set():
                    self.typed.set()
                    await asyncio.sleep(0.002)
                request.listener(place, SampledToken(id, sample.logprobs[place], sample.version))
                for _ in range(5):  # enough for it to be read and written
                    await asyncio.sleep(0)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return sample


def typing(policy, holds=False):
    return replace(policy, sampler=Typist(policy.sampler, holds))
