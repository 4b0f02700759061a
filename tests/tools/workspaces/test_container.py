import asyncio
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from agentic_rl import run_command
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import ContainerWorkspace, SandboxError
from tests.support.services import service
from tests.support.workspaces import opened, rex_server

pytest.importorskip("swerex")


@pytest.mark.slow
def test_a_long_command_no_program_and_a_dead_server(tmp_path):
    async def agent(task, chat):
        await chat.complete([{"role": "user", "content": "Go."}])
        async with ContainerWorkspace(deployment(), directory=str(tmp_path)) as workspace:
            assert str(await workspace.run("sleep 1.5; echo late")) == "late"  # after a second poll
            with pytest.raises(TypeError, match="a container cannot reach the gateway"):
                await run_command(chat, ["true"], workspace=workspace)
            server.kill()
            server.wait()
            with suppress(SandboxError):
                await workspace.run("true")
        return 1.0

    with rex_server(tmp_path) as (deployment, server):
        episode = asyncio.run(ScriptedModel("Yes.").run(agent, {}))
    assert episode.reward is None
    assert "the container did not answer: ClientConnectorError" in episode.failure.detail


def test_the_server_cannot_make_us_call_a_function(tmp_path):
    from swerex.deployment.remote import RemoteDeployment

    error = {"class_path": "os.mkdir", "message": str(tmp_path / "made")}
    with service(lambda _: (511, {"swerexception": error})) as (url, _):
        workspace = ContainerWorkspace(RemoteDeployment(port=urlsplit(url).port, auth_token="any"))
        with pytest.raises(SandboxError, match=r"its server raised os\.mkdir"), opened(workspace):
            pass
    assert not (tmp_path / "made").exists()


def test_what_is_no_container_is_refused(tmp_path, monkeypatch):
    from swerex.deployment.docker import DockerDeployment
    from swerex.deployment.local import LocalDeployment

    monkeypatch.setenv("PATH", str(tmp_path))  # so there is no docker
    faults = {"starts no container": LocalDeployment(), "did not start.*docker": DockerDeployment()}
    for message, deployment in faults.items():
        with pytest.raises(SandboxError, match=message), opened(ContainerWorkspace(deployment)):
            pass
    with pytest.raises(TypeError, match=r"such as DockerDeployment\(image=...\), not 'python:3'"):
        ContainerWorkspace("python:3")
    monkeypatch.setitem(sys.modules, "swerex.deployment.abstract", None)
    with pytest.raises(ImportError, match="pip install 'swe-rex"):
        ContainerWorkspace(None)
