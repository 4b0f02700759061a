"""Starting Ray actors and calling them, with errors that read as the user needs them."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
_GPU_SHARE = 0.5  # only a booking: it puts trainer and sampler on one GPU, and limits neither


@dataclass(frozen=True)
class Actor:
    name: str
    handle: Any

    @classmethod
    def launch(cls, name: str, code: type, device: Device | None, **options: Any) -> "Actor":
        """`code` does its set-up in a method, since Ray hides an error in a constructor."""
        environment = _QUIET | (device.process_environment() if device else {})
        factory: Any = ray.remote(code).options(
            num_cpus=0,  # phases take turns on the same cores, so a booking could only block
            num_gpus=_GPU_SHARE if device and device.kind == "cuda" else 0,
            runtime_env={"env_vars": environment},
            **options,
        )
        return cls(name, factory.remote())

    async def call(self, method: str, *args: Any) -> Any:
        reference = getattr(self.handle, method).remote(*args)
        try:
            return await reference
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
        except RayActorError as error:
            raise UserError(f"the {self.name} process died: {error}") from error
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
