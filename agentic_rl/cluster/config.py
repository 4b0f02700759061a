"""The config's `cluster` section."""

from collections.abc import Iterator
from typing import Annotated, Literal

from agentic_rl.core.section import (
    IF_APART,
    IF_NO_TASKS,
    Auto,
    Count,
    Label,
    OneOrSeveral,
    Positive,
    Resume,
    Section,
    Size,
    UnusedIf,
    VariableName,
)

_IF_PRIVATE = UnusedIf("cluster.address", None)
_IF_NOT_HYBRID = UnusedIf("cluster.placement", "colocated", "disaggregated", "auto")
_IF_COLOCATED = UnusedIf("cluster.placement", "colocated")
_NodeLabels = dict[Literal["trainer", "sampler", "reward_model", "agents"], dict[Label, Label]]


class ClusterConfig(Section):
    marks = (Resume.OPERATIONAL,)

    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    devices: Size | Auto = "auto"
    placement: Literal["colocated", "disaggregated", "hybrid", "auto"] = "colocated"
    trainer_devices: Annotated[Size | Auto, _IF_NOT_HYBRID] = "auto"
    streaming: Annotated[Literal["auto", "none", "in_order", "as_finished"], _IF_COLOCATED] = "auto"
    max_staleness: Annotated[Count, IF_NO_TASKS] = 0
    address: str | None = None
    nodes: Annotated[_NodeLabels, _IF_PRIVATE] = {}
    send_variables: Annotated[tuple[VariableName, ...], OneOrSeveral, _IF_PRIVATE] = ()
    send_files: Annotated[tuple[str, ...], OneOrSeveral, _IF_PRIVATE] = ()
    sync_bucket_mib: Positive | Auto = "auto"
    sync_via_host: Annotated[bool, IF_APART] = False
    peak_tflops: Positive | Auto = "auto"

    def conflicts(self) -> Iterator[str]:
        if "://" in (self.address or "") or self.address in ("", "local"):
            yield "cluster.address must be auto or HOST:PORT, with this command run on a node"

    @property
    def bucket_bytes(self) -> int:
        """Zero stands for `auto`, which the trainer's ranks resolve from the model's size."""
        return 0 if self.sync_bucket_mib == "auto" else max(1, int(self.sync_bucket_mib * 2**20))
