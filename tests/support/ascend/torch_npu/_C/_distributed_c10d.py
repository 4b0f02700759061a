"""HCCL, carried by gloo. Its groups take only NPU tensors, and one process for each chip."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_any_only, tree_map_only

from torch_npu import npu

# ProcessGroup's names for them, and its back end's. They differ between versions of torch.
_COLLECTIVES = {
    **{name: name for name in ("allreduce", "broadcast", "allgather", "send", "recv")},
    **dict.fromkeys(("_allgather_base", "all_gather_single"), "_allgather_base"),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_single"), "_reduce_scatter_base"),
    **dict.fromkeys(("alltoall_base", "all_to_all_single"), "alltoall_base"),
}
_COALESCED = {
    "allgather_into_tensor_coalesced": "_allgather_base",
    "all_gather_single_coalesced": "_allgather_base",
    "reduce_scatter_tensor_coalesced": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "_reduce_scatter_base",
}


class ProcessGroupHCCL:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        assert options.group_id
        assert options.hccl_config["hccl_buffer_size"], "its ranks' HCCL_BUFFSIZE may differ"
        self._gloo = _connect(store, rank, size)

    def broadcast(self, tensor, root):
        assert tensor.is_npu
        return self._gloo.broadcast(npu.memory.on_host(tensor), root)


def register():
    dist.Backend.register_backend("hccl", lambda *group: _connect(*group[:3]), devices=["npu"])
    for names, adapt in ((_COLLECTIVES, _carried), (_COALESCED, _one_by_one)):
        for name in names.keys() & vars(dist.ProcessGroup).keys():
            setattr(dist.ProcessGroup, name, adapt(getattr(dist.ProcessGroup, name), names[name]))


def _connect(store, rank, size):
    for side in ("HOST", "NPU"):
        assert os.environ.get(f"HCCL_{side}_SOCKET_PORT_RANGE") == "auto", "EJ0003: port is bound"
    assert not os.environ.get("RANK_TABLE_FILE"), "the group would have the table's ranks"
    chip = npu.visible_chips()[int(os.environ.get("NPU_DOUBLE_LOCAL_RANK", 0))]
    assert store.add(f"chip {chip}", 1) == 1, f"two ranks of a group are on chip {chip}"
    return dist.ProcessGroupGloo(store, rank, size)


def _carried(original, name):
    def collective(group, *args, **kwargs):
        if not tree_any_only(torch.Tensor, lambda tensor: tensor.is_npu, args):
            return original(group, *args, **kwargs)
        assert not tree_any_only(torch.Tensor, lambda tensor: tensor.is_cpu, args)
        is_empty = not tree_any_only(torch.Tensor, torch.numel, args)
        assert not is_empty or name == "alltoall_base", "an empty collective"  # experts may idle
        gloo = group._get_backend(torch.device("npu"))
        return getattr(gloo, name)(*tree_map_only(torch.Tensor, npu.memory.on_host, args), **kwargs)

    return collective


def _one_by_one(_, name):
    def collective(group, outputs, inputs, *options):
        for output, input in zip(outputs, inputs, strict=True):
            (work := getattr(group, name)(output, input, *options)).wait()
        return work

    return collective
