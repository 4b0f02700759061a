"""A policy with its spaces and observation statistics, which is all that it takes to act."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from agentic_rl.embodied.config import PolicyConfig
from agentic_rl.embodied.policies.base import Observations
from agentic_rl.embodied.policies.choice import make_policy
from agentic_rl.embodied.spaces import STATE, Array, Arrays, Spaces
from agentic_rl.errors import UserError
from agentic_rl.runtime.files import read_object, write_object

DESCRIPTION_FILE, WEIGHTS_FILE = "policy.json", "model.safetensors"
FORMAT_VERSION = 1
_MOST_DEVIATIONS = 10.0
_LEAST_STD = 1e-2  # or a number that has hardly varied yet would swamp the rest once it does


class Description(BaseModel):
    format_version: int = FORMAT_VERSION
    policy: PolicyConfig
    spaces: Spaces
    is_off_policy: bool


class Statistics(nn.Module):
    """The running mean and variance of the state."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, states: Tensor) -> Tensor:
        std = self.variance.sqrt().clamp_(min=_LEAST_STD)
        return ((states - self.mean) / std).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def add(self, states: Array) -> None:
        share = len(states) / (int(self.count) + len(states))
        moments = (states.mean(0, np.float64), states.var(0, np.float64))
        mean, variance = (torch.from_numpy(own).to(self.mean) for own in moments)
        self.variance.lerp_(variance, share).add_((mean - self.mean).square() * share * (1 - share))
        self.mean.lerp_(mean, share)
        self.count += len(states)


class Controller(nn.Module):
    def __init__(self, description: Description, device: torch.device) -> None:
        super().__init__()
        self.description, self.spaces, self.device = description, description.spaces, device
        keys, size = description.policy, self.spaces.state_size
        self.policy = make_policy(keys, self.spaces, is_off_policy=description.is_off_policy)
        self.statistics = Statistics(size) if keys.normalize and size else None
        self.to(device).eval()  # dropout would make a sample's log-prob impossible to find again

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """Returns the deterministic action for one of the environment's own observations.

        With `policy.chunk` above 1, it returns that many actions, to be executed in order.
        """
        seen = {key: value[None] for key, value in self.spaces.encode(observation).items()}
        actions = self.spaces.to_env(self.policy.act(self.inputs(seen))[0].float().cpu().numpy())
        return actions if self.policy.chunk > 1 else actions[0]

    def inputs(self, seen: Arrays) -> Observations:
        """Returns a batch as the policy takes it."""
        inputs = {key: torch.tensor(value, device=self.device) for key, value in seen.items()}
        if statistics := self.statistics:
            inputs[STATE] = statistics(inputs[STATE])
        return inputs

    def observe(self, seen: Arrays) -> None:
        if self.statistics:
            self.statistics.add(seen[STATE])

    def weights(self) -> dict[str, Tensor]:
        """They share the module's memory."""
        if not self.policy.is_pretrained:
            return self.state_dict()
        frozen = {
            n for n, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad
        }
        return {name: own for name, own in self.state_dict().items() if name not in frozen}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        own = self.weights()
        for name in sorted(own.keys() | weights.keys()):
            if name not in own or name not in weights or own[name].shape != weights[name].shape:
                raise UserError(f"the saved weights and the policy differ in {name}")
            own[name].copy_(weights[name])

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_tensors({k: v.clone() for k, v in self.weights().items()}, folder / WEIGHTS_FILE)
        write_object(folder / DESCRIPTION_FILE, json.loads(self.description.model_dump_json()))

    def load(self, folder: Path) -> None:
        if (saved := read_description(folder).spaces) != self.spaces:
            raise UserError(
                f"the policy in {folder} is for {saved}, but the environment has {self.spaces}"
            )
        try:
            self.load_weights(load_file(folder / WEIGHTS_FILE))
        except (OSError, SafetensorError, UserError) as error:
            raise UserError(f"{folder / WEIGHTS_FILE} cannot be loaded: {error}") from error


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file({name: own.cpu().contiguous() for name, own in tensors.items()}, file)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {file}: {error}") from error


def read_description(folder: Path) -> Description:
    if not (keys := read_object(file := folder / DESCRIPTION_FILE)):
        raise UserError(f"{folder} has no {DESCRIPTION_FILE}; give a run's export or best folder")
    if (version := keys.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{file} has format {version}; upgrade agentic_rl to read it")
    try:
        return Description.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def load_policy(
    folder: str | os.PathLike[str], device: str = "cpu", *, path: str | None = None
) -> Controller:
    """Returns an exported policy. One of your own class needs its `path`, as in `policy.path`."""
    description = read_description(Path(folder))
    # The folder may come from anyone, so it does not get to name code that is then run.
    if bool(own := description.policy.path) != bool(path):
        wanted = f"was trained as {own}; pass that class as" if own else "is built in, and takes no"
        raise UserError(f"the policy in {folder} {wanted} path=")
    description.policy = description.policy.model_copy(update={"path": path})
    controller = Controller(description, torch.device(device))
    controller.load(Path(folder))
    return controller
