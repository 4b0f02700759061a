import socket
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.rendezvous import TIMEOUT, FileRendezvous, serve_rendezvous
from agentic_rl.devices.selection import DEVICES
from agentic_rl.samplers.vllm.backend import engine_environment
from tests.support.local import CPU
from tests.support.ranks import on_ranks


def test_no_store_and_no_engine_gives_up_before_the_watchdog(tmp_path):
    assert timedelta(days=1) < TIMEOUT < timedelta(milliseconds=2**31)
    store = FileRendezvous(tmp_path).store("a", 1)
    with serve_rendezvous("127.0.0.1") as tcp:
        assert store.timeout == tcp.store("a", 1).underlying_store.timeout == TIMEOUT
    assert CPU.separate_group("a", store, 0, 1).options._timeout == TIMEOUT
    engines = {v for name, v in engine_environment(CPU).items() if "TIMEOUT" in name}
    assert engines == {str(int(TIMEOUT.total_seconds()))}
    hccl = DEVICES["npu"].environment([], trains=True).defaults
    assert (hccl["HCCL_CONNECT_TIMEOUT"], hccl["HCCL_EXEC_TIMEOUT"]) == ("7200", "17340")


@pytest.mark.slow
def test_that_timeout_decides_how_late_a_first_rank_may_be(tmp_path, monkeypatch):
    """Each new communicator of HCCL's or NCCL's waits on the store for its first rank's key."""
    first, patient = (FileRendezvous(tmp_path).store("a", 3) for _ in range(2))
    monkeypatch.setattr("agentic_rl.devices.rendezvous.TIMEOUT", timedelta(milliseconds=1))
    hasty = FileRendezvous(tmp_path).store("a", 3)
    (late := threading.Timer(5, first.set, ("id", "x"))).start()
    try:
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            hasty.get("id")
    finally:
        late.cancel()
    threading.Timer(0.1, first.set, ("id", "x")).start()
    assert patient.get("id") == b"x"


@pytest.mark.slow
def test_no_group_of_megatrons_or_of_a_librarys_gives_up_before_it():
    def timeouts():
        from agentic_rl.devices.rendezvous import lengthen_default_timeouts

        def of_all_groups():
            groups = dist.distributed_c10d._world.pg_map
            return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}

        megatrons = of_all_groups()
        lengthen_default_timeouts()
        dist.new_group()
        return megatrons, of_all_groups()

    assert on_ranks(Parallelism(tensor=2), timeouts) == ({TIMEOUT}, {TIMEOUT})


def test_vllms_sockets_fit_under_a_long_tmpdir(tmp_path, monkeypatch):
    (scratch := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.delenv("VLLM_RPC_BASE_PATH", raising=False)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{engine_environment(CPU)['VLLM_RPC_BASE_PATH']}/{'0' * 36}")
    assert (scratch / ("0" * 36)).is_socket()
