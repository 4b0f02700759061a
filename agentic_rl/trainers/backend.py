"""What a trainer back end provides, and the settings that it is given."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import torch
import torch.distributed as dist

from agentic_rl.batching.forest import MIN_SHARED_TOKENS
from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.episode import POLICY
from agentic_rl.core.grammar import Grammars
from agentic_rl.core.model import Loss, role_of
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.section import Component
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import TIMEOUT, Rendezvous, connecting_quietly
from agentic_rl.models.config import ModelConfig, ModelSpec
from agentic_rl.models.registry import register_families
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.trainers.config import TRAINERS, TrainerConfig
from agentic_rl.weights.tokenizer import read_tokenizer
from agentic_rl.weights.transports import NamedTensors

if TYPE_CHECKING:
    from agentic_rl.trainers.saving import Part


@dataclass(frozen=True)
class TrainerSettings:
    """The `trainer` section, with what the run has resolved."""

    config: TrainerConfig
    model: ModelConfig
    device: Device
    dtype: torch.dtype
    parallelism: Parallelism
    models: Mapping[str, ModelSpec]  # by role; their paths are folders
    offloads: bool = False
    names_as_in_memory: bool = False  # and not as in a checkpoint, for the weights that are sent
    template: TemplateChoice = field(default_factory=TemplateChoice)  # for the export
    peak_flops: float | None = None  # of one device; None measures it
    shortest_shared: int = MIN_SHARED_TOKENS
    tokenizer_folder: Path | None = None  # the samplers'; None is each model's own
    others: Mapping[str, "TrainerSettings"] = field(default_factory=dict)  # by `ModelSpec.owner`

    @property
    def backend(self) -> type["TrainerBackend"]:
        return TRAINERS[self.config.backend]

    @property
    def min_shared_tokens(self) -> int | None:
        """The length of the shortest prefix that is computed only once, if any is."""
        return self.shortest_shared if self.config.share_prefixes else None

    def grammars(self, folder: Path) -> Grammars:
        """Returns the grammars for the model in this folder.

        A teacher must allow just what the samplers did.
        """
        return Grammars(partial(read_tokenizer, self.tokenizer_folder or folder))


class RankModel(Protocol):
    """One rank's part of a model. Every rank makes the same calls, each with its own share."""

    def sizing(self) -> Sizing: ...

    def score(self, share: Share) -> SharePass | None:
        """Runs a share forward. Only one of the ranks that have the same share returns a result."""
        ...

    def offload(self, *, keep_weights: bool) -> None: ...

    def restore(self) -> None: ...


@runtime_checkable
class RankTrainer(RankModel, Protocol):
    """The ranks' side of a `TrainableModel`."""

    def forward_backward(self, share: Share, loss: Loss[Any], teacher: Any) -> SharePass | None: ...

    def step(self, lr: float, denominator: float) -> float: ...

    def weights(self) -> NamedTensors: ...

    def begin_save(self, folder: Path) -> "Future[Part]": ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None: ...


class TrainerBackend(Component, ABC):
    """A kind of trainer, as `trainer.backend` names it.

    Its module imports no engine, as the driver reads it too.
    """

    has_own_layers: ClassVar[bool]  # built from a model family, and not by transformers
    uses_fsdp: ClassVar[bool]
    dry_run_module: ClassVar[str]  # whose `install` stands in for weight files and other ranks

    @staticmethod
    @abstractmethod
    def start(settings: TrainerSettings, rank: int, rendezvous: Rendezvous) -> None:
        """Makes this process one of the ranks."""

    @staticmethod
    @abstractmethod
    def load(folder: Path, settings: TrainerSettings, spec: ModelSpec, policy: Any) -> RankModel:
        """`policy` is loaded first, so that another role may share its memory."""


@connecting_quietly()
def join_ranks(settings: TrainerSettings, rank: int, rendezvous: Rendezvous) -> None:
    ranks, backend = settings.parallelism.ranks, settings.device.collective_backend
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.10's own checkpoints
    settings.device.synchronize()  # which loads an NPU's plugin
    store = rendezvous.store("trainer", ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)


def load_roles(
    folder: Path, settings: TrainerSettings, rank: int, rendezvous: Rendezvous
) -> dict[str, RankModel]:
    """Returns this rank's part of each role's model. `folder` has the starting model."""
    with heavy_imports():
        settings.backend.start(settings, rank, rendezvous)
    register_families(settings.model.families)
    settings.device.choose_kernels()
    settings = replace(settings, tokenizer_folder=folder)
    models: dict[str, RankModel] = {}
    for role, spec in {POLICY: settings.models[POLICY], **settings.models}.items():
        own = Path(spec.path or folder)
        theirs, asked = settings, spec
        if spec.owner != POLICY:  # it is loaded as in a run that starts from its owner's folder
            theirs = replace(settings.others.get(spec.owner, settings), tokenizer_folder=own)
            asked = replace(spec, path=None)
        models[role] = settings.backend.load(own, theirs, asked, models.get(role_of(spec.owner)))
    return models
