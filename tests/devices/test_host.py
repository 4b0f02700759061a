import os

from agentic_rl.devices import host


def test_a_containers_limits_and_the_affinity_count(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert host.usable_cores() == 8
    (tmp_path / "cpu.max").write_text("350000 100000\n")
    (tmp_path / "memory.max").write_text("4096\n")
    assert (host.usable_cores(), host.usable_memory_bytes()) == (3, 4096)
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 96\n")
    assert host.free_memory_bytes() == 3000
