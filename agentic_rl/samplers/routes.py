"""The routes of a reply and its prompt, as a sampler collects them."""

from dataclasses import replace

import numpy as np

from agentic_rl.core.routes import Experts, KnownRoutes, Routes
from agentic_rl.core.sampling import SampleRequest


def first_wanted(known: KnownRoutes, version: int, tokens: int) -> int:
    """Returns the first position whose route a sampler must give, as it reads on from `tokens`.

    New weights read the whole prompt again and may route it otherwise, so all of it is sent again.
    """
    return min(known.tokens, tokens - 1) if known.version == version else 0


def routes_of(tokens: list[int], start: int, experts: Experts, version: int) -> Routes:
    """Returns the routes from `start` on, but for the last token, which the model has not read."""
    ids = np.array(tokens[start:-1], np.int32)
    return Routes(start, ids, np.ascontiguousarray(experts[: len(ids)]), version)


def with_known(request: SampleRequest, routes: Routes | None) -> SampleRequest:
    """The request for the rest of a reply, whose earlier part was sampled with these routes."""
    if not routes:
        return request
    return replace(request, known_routes=KnownRoutes(routes.stop, routes.version))
