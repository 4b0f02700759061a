"""Seeds derived from where a request stands in a run, so that none has to be saved."""

import hashlib


def derive_seed(*path: int | str) -> int:
    """A 63-bit seed; paths that differ in any part give unrelated seeds."""
    digest = hashlib.blake2b(repr(path).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
