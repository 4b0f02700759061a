"""Variables for the processes that this one starts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import NOT_SECRETS, SECRETS

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")


def sent_variables(names: Sequence[str]) -> dict[str, str]:
    """This process's variables for the agent on a joined cluster, with which ones are secrets."""
    if missing := [name for name in names if name not in os.environ]:
        raise UserError(f"cluster.send_variables: {missing[0]} is not set; export it")
    return {name: os.environ[name] for name in (*names, SECRETS, NOT_SECRETS) if name in os.environ}


@contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
