"""How a trainer's model is spread over its ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    pipeline: int = 1
    virtual_pipeline: int = 1  # runs of layers on each pipeline stage
    data: int = 1
    context: int = 1  # ranks that share out a micro-batch's tokens, and in attention its heads
    expert: int = 1  # this many of a stage's ranks share out the experts
    sequence: bool = False  # split activations over the tensor-parallel ranks too

    @property
    def ranks(self) -> int:
        return self.tensor * self.context * self.pipeline * self.data

    def stage(self, rank: int) -> int:
        """Returns a rank's place in the pipeline."""
        return rank // (self.ranks // self.pipeline)

    def data_rank(self, rank: int) -> int:
        """Returns which share of a batch a rank works on. Tensor ranks are neighbours."""
        return rank // (self.tensor * self.context) % self.data
