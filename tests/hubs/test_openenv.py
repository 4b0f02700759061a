import asyncio
import json
import random
import socket
import subprocess

import pytest
from aiohttp import web

from agentic_rl.errors import UserError
from agentic_rl.hubs.openenv_client import Client
from agentic_rl.hubs.program import HubError, find_python
from agentic_rl.hubs.registry import opened
from agentic_rl.runtime.log import printed_by
from tests.support.hubs import FOLDER, both_sets, episode, hub, play, said_to

pytestmark = pytest.mark.slow
TASK = {"seed": 1}


@pytest.fixture(scope="module")
def url(needs_hub):
    needs_hub("openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = ["-m", "uvicorn", "servers:app", "--fd", str(listener.fileno())]
        python = find_python(hub("openenv", "any"))
        with subprocess.Popen([python, *words], cwd=FOLDER, pass_fds=[listener.fileno()]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.kill()


def goal(task, goals=1000):
    return random.Random(task["seed"]).randint(1, goals)


def move(steps, **more):
    return json.dumps({"steps": steps, **more})


def test_held_out_tasks_start_differently_from_all_training_ones(url):
    config = hub("openenv", f"{url}/walk", options={"goals": 6}, train_tasks=30)
    train, held_out = ({goal(task, 6) for task in own} for own in both_sets(config))
    assert (len(held_out), train) == (3, set(range(1, 7)) - held_out)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"goals": 1}, "starts alike"), ({"is_seeded": False}, "starts differently each time")],
)
def test_a_server_that_ignores_its_seed_draws_a_warning(url, options, message):
    with printed_by((lines := []).append):
        train, held_out = both_sets(hub("openenv", f"{url}/walk", options=options))
    assert len({task["seed"] for task in train + held_out}) == 9
    assert [message in line for line in lines] == [True]


def test_more_episodes_than_places_take_turns_and_invalid_actions_cost_what_is_set(url):
    wrong = ["go", '{"steps": "far"}', "{}", move(1, speed=2)]
    replies = [
        *wrong,
        f"```json\n{move(1)}\n```",
        f"<think>{move(0)}</think>{move(goal(TASK) - 1)}",
    ]
    episodes = play(hub("openenv", f"{url}/walk", invalid_reward=-1), *[(TASK, replies)] * 7)
    assert [e.reward for e in episodes] == [-4 - 0.25 + 1] * 7
    first, *answers = said_to(episodes[0])
    assert json.loads(first) == {"place": 0, "goal": goal(TASK)}
    assert "steps: Input should be a valid integer" in answers[1]
    assert '"steps"' in episodes[0].messages[0]["content"]
    assert episodes[0].metrics["invalid_actions"] == 4


def test_the_servers_own_faults_are_failures(url):
    plays = ((TASK, move(1, fault=fault)) for fault in ("raise", "observation"))
    raised, invalid = play(hub("openenv", f"{url}/walk"), *plays)
    assert "the walk broke" in raised.failure.detail
    assert "nowhere" in invalid.failure.detail


def test_tools_are_called_and_only_their_crashes_are_failures(url):
    def calls(*codes):
        return TASK, [f"<turn>{json.dumps({'code': code})}</turn>" for code in codes]

    config = hub("openenv", f"{url}/safe")
    won, crashed, silent = play(config, calls(-1, "x", 2, 7), calls(0), (TASK, "No."))
    assert (won.reward, won.metrics["invalid_actions"], silent.reward) == (1, 2, 0)
    assert said_to(won)[0] == "Open the safe."
    assert said_to(won)[1::2] == ["Error: a code is positive", "shut"]
    assert "division by zero" in crashed.failure.detail


def test_an_app_that_dies_fails_its_episode_and_is_started_again(needs_hub):
    needs_hub("openenv")

    async def run():
        async with opened(hub("openenv", "servers:walk", folder=FOLDER)) as environments:
            died = await episode(environments, TASK, move(1, fault="die"))
            environments.train.program._process.wait()
            return died, await episode(environments, TASK, move(goal(TASK)))

    died, later = asyncio.run(run())
    assert "hung up" in died.failure.detail
    assert later.reward == 1


def test_a_url_that_is_no_server_is_explained(url):
    with pytest.raises(UserError, match=r"hub\.env: no OpenEnv server answers at .*404"):
        both_sets(hub("openenv", f"{url}/other"))


def test_a_server_that_others_keep_full_is_an_outage(url):
    async def run():
        other, ours = Client(f"{url}/walk", 60), Client(f"{url}/walk", 60)
        async with other.connection(), other.connection():
            ours._timeout_s = 1
            with pytest.raises(HubError, match=r"hub\.timeout_s"):
                await ours.connection().__aenter__()
        await asyncio.gather(other.close(), ours.close())

    asyncio.run(run())


def test_pings_are_answered_while_the_model_thinks():
    async def run():
        answered = asyncio.Event()

        async def serve(request):
            await (socket := web.WebSocketResponse(autoping=False)).prepare(request)
            await socket.receive()
            await socket.send_json({"type": "state", "data": {}})
            await socket.ping()
            if (await socket.receive()).type == web.WSMsgType.PONG:
                answered.set()
            await socket.receive()
            return socket

        await (runner := web.ServerRunner(web.Server(serve))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = Client(f"http://127.0.0.1:{runner.addresses[0][1]}", 60)
        async with client.connection():
            await asyncio.wait_for(answered.wait(), 60)
        await asyncio.gather(client.close(), runner.cleanup())

    asyncio.run(run())
