"""Starting Ray actors and calling them, with errors that read as the user needs them."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Seat:
    """Where an actor computes."""

    device: Device
    share: float  # of one accelerator
    threads: int


@dataclass(frozen=True)
class Actor:
    name: str
    handle: Any

    @classmethod
    def launch(cls, name: str, code: type, seat: Seat | None, **options: Any) -> "Actor":
        """`code` does its set-up in a method, since Ray hides an error in a constructor."""
        environment = _QUIET | (seat.device.process_environment(seat.threads) if seat else {})
        factory: Any = ray.remote(code).options(
            num_cpus=0,  # phases take turns on the same cores, so a booking could only block
            num_gpus=seat.share if seat and seat.device.kind == "cuda" else 0,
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
            if isinstance(error.cause, torch.OutOfMemoryError | MemoryError):
                raise self._out_of_memory(error.cause) from error
            raise
        except OutOfMemoryError as error:
            raise self._out_of_memory(error) from error
        except RayActorError as error:
            raise UserError(f"the {self.name} process died: {error}") from error
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise

    def _out_of_memory(self, error: BaseException) -> UserError:
        return UserError(
            f"the {self.name} ran out of memory; lower trainer.micro_batch_tokens or "
            f"rollout.max_context_tokens, or use a smaller model. {error}"
        )
