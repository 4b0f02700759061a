"""Agreeing which of several workers came first, in Ray's own store, which outlasts any of them."""

import uuid
from dataclasses import dataclass, field

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

_NAMESPACE = "agentic_rl"


@dataclass(frozen=True)
class Claims:
    prefix: bytes = field(default_factory=lambda: uuid.uuid4().bytes)

    def claim(self, name: bytes, claimant: int) -> bool:
        """Whether it was the first to ask. When its work is redone, it gets the same answer."""
        key, own = self.prefix + name, b"%d" % claimant
        is_taken = _internal_kv_put(key, own, overwrite=False, namespace=_NAMESPACE)
        return not is_taken or bool(_internal_kv_get(key, namespace=_NAMESPACE) == own)

    def forget(self) -> None:
        _internal_kv_del(self.prefix, del_by_prefix=True, namespace=_NAMESPACE)
