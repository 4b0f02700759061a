"""Asking a sampler only for the routes that an episode does not have yet."""

from dataclasses import replace

from agentic_rl.core.prefix import Branch, Prefix, PrefixTree
from agentic_rl.core.routes import KnownRoutes, Routes
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest


class RouteKeeper:
    """A `Sampler` for calls whose prompts repeat each other. Any engine may serve each of them."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._version = 0  # the latest that it has met; the routes of older ones are of no more use
        self._tree = PrefixTree()
        self._owners: dict[Branch, Routes] = {}  # each has, or links to, its branch's whole path

    async def sample(self, request: SampleRequest) -> Sample:
        tree, earlier = self._tree, None
        known = tree.follow(tree.empty, request.prompt_ids) if self._owners else tree.empty
        if known.length:
            earlier = self._owners[known.branch]
            request = replace(request, known_routes=KnownRoutes(known.length, self._version))
        sample = await self._sampler.sample(request)
        if not (routes := sample.routes):
            return sample
        if routes.start:
            routes = replace(routes, earlier=earlier)
        if routes.version > self._version:
            self._version, self._tree, self._owners = routes.version, PrefixTree(), {}
        if routes.version == self._version:
            self._file(routes, known.cut(routes.start) if routes.start else self._tree.empty)
        return replace(sample, routes=routes)

    def _file(self, routes: Routes, before: Prefix) -> None:
        self._owners.setdefault(self._tree.extend(before, routes.ids).branch, routes)
