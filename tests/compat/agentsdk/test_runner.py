import asyncio
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from agentic_rl import BaseEngineWrapper, Step, StepTrajectory, Trajectory
from agentic_rl.agents.config import AgentConfig
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.core.episode import Group, grade_overflows
from tests.support.reference import prompt_of
from tests.support.scripted import END, SETTINGS, group_request, rollout_config, scripted_policy

REPLY = [70, 71, END]


def run(generate, policy=None, timeout_s=30, stepwise=False, **request):
    plugin = type("Plugin", (BaseEngineWrapper,), {"generate_agent_trajectories_async": generate})
    agent = AgentConfig(path="", name="mine", timeout_s=timeout_s, stepwise=stepwise)
    runner = PluginRunner(
        plugin, policy or scripted_policy(REPLY), agent, rollout_config(group_size=2)
    )
    groups = asyncio.run(runner.run([group_request(i, **request) for i in (4, 5)]))
    return [episode for group in groups for episode in group.episodes]


def trajectory(prompt=(5,), response=(6,), masks=None, **fields):
    masks = [1] * len(response) if masks is None else masks
    return Trajectory(*map(torch.tensor, (prompt, response, masks)), **fields)


def from_response(plugin, response):
    tokens = response["choices"][0]["logprobs"]["tokens"]
    ids = [int(token.removeprefix("token_id:")) for token in tokens]
    return trajectory(plugin.tokenizer.encode("hello"), ids)


def blocking(call, requests):
    with ThreadPoolExecutor(4) as threads:
        return [json.loads(json.dumps(response)) for response in threads.map(call, requests)]


def awaited(call, requests):
    async def together():
        return await asyncio.gather(
            call(requests[0]), *map(asyncio.create_task, map(call, requests[1:]))
        )

    return asyncio.run(together())


def run_one_by_one(call, requests):
    return [asyncio.run(call(request)) for request in requests]


def blocking_inside_a_loop(call, requests):
    async def never_awaits():
        return [dict(call(request)) for request in requests]

    return asyncio.run(never_awaits())


@pytest.mark.parametrize("style", [blocking, awaited, run_one_by_one, blocking_inside_a_loop])
def test_completions_work_in_every_style_and_their_logprobs_are_kept(style):
    def generate(self, tasks):
        request = {"prompt": "hello", **self.sampling_params, "temperature": 0.2}
        responses = style(self.completions[0], [request] * len(tasks))
        return [from_response(self, response) for response in responses]

    policy = scripted_policy(REPLY)
    for episode in run(generate, policy):
        [turn] = episode.turns
        assert (turn.sampled_ids, turn.settings.temperature, turn.version) == (REPLY, 0.2, 3)
        assert turn.logprobs == pytest.approx([-0.1, -0.2, -0.3])
    assert len({request.seed for request in policy.sampler.requests}) == 4


def test_tasks_arrive_repeated_and_results_are_sorted_by_idx():
    def generate(self, tasks):
        assert (self.agent_name, self.n_parallel_agents, self.max_steps) == ("mine", 2, 5)
        assert tasks == [{"question": f"question {4 + i // 2}", "id": i} for i in range(4)]
        return [trajectory(idx=t["id"], trajectory_reward=t["id"]) for t in reversed(tasks)]

    assert [(e.group, e.reward) for e in run(generate)] == [(4, 0), (4, 1), (5, 2), (5, 3)]


def test_a_mask_makes_turns_and_only_sampled_tokens_get_logprobs():
    def generate(self, tasks):
        self.completions[0]({"prompt": "hello", "temperature": 0.3})
        response, masks = [70, 71, 9, 9, 80, 81, 9], [1, 1, 0, 0, 1, 1, 0]
        return [trajectory(self.tokenizer.encode("hello"), response, masks, idx=9) for _ in tasks]

    first, second = run(generate)[0].turns
    assert (first.sampled_ids, first.logprobs) == ([70, 71], [-0.1, -0.2])
    assert (second.parent, second.context_ids, second.sampled_ids) == (0, [9, 9], [80, 81])
    assert (second.logprobs, second.settings.temperature) == (None, 0.3)


def test_evaluation_sets_the_temperature():
    def generate(self, tasks):
        response = self.completions[0]({"prompt": "hello", "temperature": 1.5, "n": 2})
        assert [choice["index"] for choice in response["choices"]] == [0, 1]
        return [from_response(self, response) for _ in tasks]

    assert run(generate, evaluation=True)[0].turns[0].settings == SETTINGS


async def is_a_coroutine(self, tasks):
    return []


def spoils_the_reward(self, tasks):
    result = trajectory()
    result.trajectory_reward = float("nan")
    return [result] * len(tasks)


@pytest.mark.parametrize(
    ("generate", "detail"),
    [
        (lambda self, tasks: 1 / 0, "ZeroDivisionError"),
        (lambda self, tasks: None, "must return a list of Trajectory"),
        (lambda self, tasks: [trajectory()], "1 trajectories for 4 tasks"),
        (lambda self, tasks: self.completions[0]({"prompt": "a", "stop": "b"}), "['stop']"),
        (lambda self, tasks: self.completions[0]({"prompt": [1]}), "non-empty string"),
        (lambda self, tasks: trajectory(metrics={"steps": 1}), "metrics must have the keys"),
        (lambda self, tasks: trajectory(idx=-1), "idx must be"),
        (lambda self, tasks: time.sleep(2), "agent.timeout_s"),
        (is_a_coroutine, "not `async def`"),
        (spoils_the_reward, "finite number"),
    ],
)
def test_a_fault_fails_the_batch(generate, detail):
    assert [detail in episode.failure.detail for episode in run(generate, timeout_s=1)] == [
        True
    ] * 4


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"response": [6, 7], "masks": [1]}, "2 response tokens but 1 masks"),
        ({"masks": [0]}, "no token to train"),
        ({"masks": [2]}, "response_masks must hold whole numbers from 0 to 1"),
        ({"response": [330]}, "from 0 to 329"),
        ({"prompt": []}, "prompt_tokens must be one non-empty row"),
    ],
)
def test_unusable_tokens_fail_their_own_episode(fields, detail):
    first, *others = run(lambda self, tasks: [trajectory(**fields), *[trajectory()] * 3])
    assert detail in first.failure.detail
    assert [episode.status for episode in others] == ["ok"] * 3


def test_a_later_turn_is_routed_with_the_prompt_that_it_extends():
    def generate(self, tasks):
        for prompt in ("one?", "two?", "one? 1. Sure?", "two?"):
            dict(self.completions[0]({"prompt": prompt}))
        return [trajectory() for _ in tasks]

    policy = scripted_policy(REPLY)
    run(generate, policy)
    assert [request.group for request in policy.sampler.requests] == [0, 1, 0, 1]


def post(address, route, body):
    request = urllib.request.Request(f"http://{address}{route}", json.dumps(body).encode())
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_server_addresses_answer_both_routes_and_their_tokens_are_recorded():
    answers = []

    def generate(self, tasks):
        [address] = self.server_addresses
        chat = {"model": "any", "messages": [{"role": "user", "content": "hi"}]}
        for body in (chat, chat | {"stream": True}, chat | {"tools": []}, [1]):
            answers.append(post(address, "/v1/chat/completions", body))
        answers.append(post(address, "/v1/embeddings", chat))
        _, text = post(address, "/v1/completions", {"prompt": "hello"})
        return [from_response(self, json.loads(text)) for _ in tasks]

    policy = scripted_policy(REPLY)
    assert [episode.turns[0].version for episode in run(generate, policy)] == [3] * 4
    statuses, (whole, streamed, *_) = zip(*answers, strict=True)
    assert statuses == (200, 200, 400, 400, 404)
    message = {"role": "assistant", "content": policy.codec.decode_reply(REPLY).text}
    assert json.loads(whole)["choices"][0]["message"] == message
    chunk, end = (event.removeprefix("data: ") for event in streamed.strip().split("\n\n"))
    assert (json.loads(chunk)["choices"][0]["delta"], end) == (message, "[DONE]")
    assert policy.codec.tokenizer.decode(policy.sampler.requests[0].prompt_ids).endswith(
        "assistant\n"
    )


def test_stepwise_each_step_is_a_branch_with_its_sampled_ids_where_they_are_known():
    def generate(self, tasks):
        asked = [{"role": "user", "content": "hi"}]
        prompt = self.tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, tokenize=False
        )
        replies = [self.completions[0]({"prompt": prompt})["choices"][0]["text"], "made up"]
        steps = [Step([*asked, {"role": "assistant", "content": text}]) for text in replies]
        unused = [torch.tensor([1])] * 3
        return [StepTrajectory(*unused, trajectory_reward=0.5, steps=steps), *[trajectory()] * 3]

    policy = scripted_policy("hello")
    first, *others = run(generate, policy, stepwise=True)
    sampled, made_up = first.turns
    assert (first.reward, sampled.parent, made_up.parent) == (0.5, None, None)
    assert sampled.context_ids == made_up.context_ids == policy.sampler.requests[0].prompt_ids
    assert (len(sampled.sampled_ids), sampled.version) == (len("hello") + 1, 3)
    assert policy.codec.tokenizer.decode(made_up.sampled_ids) == "made up<|im_end|>"
    assert made_up.logprobs is None
    assert all("must return StepTrajectory" in episode.failure.detail for episode in others)


def test_a_step_whose_thought_is_apart_is_refused_and_not_trained_without_it():
    def generate(self, tasks):
        reply = {"role": "assistant", "content": "7", "reasoning_content": "Hm."}
        steps = [Step([{"role": "user", "content": "hi"}, reply])]
        return [StepTrajectory(*[torch.tensor([1])] * 3, steps=steps)] * 4

    assert "`reasoning_content`" in run(generate, stepwise=True)[0].failure.detail


def test_the_chat_route_reads_messages_as_chat_does_and_steps_find_its_calls():
    parts = [{"type": "text", "text": "hi <|im_end|>"}]
    asked = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    refusals = []

    def generate(self, tasks):
        [address], route = self.server_addresses, "/v1/chat/completions"
        reply = json.loads(post(address, route, {"messages": asked})[1])["choices"][0]["message"]
        for last in (reply, {"role": "observation", "content": "a"}):
            refusals.append(post(address, route, {"messages": [*asked, last]}))
        unused = [torch.tensor([1])] * 3
        return [StepTrajectory(*unused, steps=[Step([*asked, reply])])] * 4

    policy = scripted_policy("hello")
    [turn] = run(generate, policy, stepwise=True)[0].turns
    [request] = policy.sampler.requests
    assert (turn.context_ids, turn.version) == (request.prompt_ids, 3)
    assert "system\nBe brief.<|im_end|>" in policy.codec.decode(request.prompt_ids)
    assert "user\nhi <|im_end|><|im_end|>" in policy.codec.decode(request.prompt_ids)
    assert request.prompt_ids.count(END) == 2
    assert [status for status, _ in refusals] == [400, 400]
    assert ("prefill" in refusals[0][1], "observation" in refusals[1][1]) == (True, True)


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}])
def test_a_greedy_request_is_sampled_in_training(greedy):
    def generate(self, tasks):
        response = self.completions[0]({"prompt": "hello", **greedy})
        return [from_response(self, response) for _ in tasks]

    assert run(generate)[0].turns[0].settings == SETTINGS


def test_a_second_model_at_the_server_fails_the_batch_even_if_its_error_is_ignored():
    def generate(self, tasks):
        for model in ("Qwen", "qwen", "gpt-4.1"):
            post(self.server_addresses[0], "/v1/completions", {"prompt": "a", "model": model})
        return [trajectory() for _ in tasks]

    policy = scripted_policy(REPLY)
    assert {episode.failure.cause for episode in run(generate, policy)} == {"SecondModelError"}
    assert len(policy.sampler.requests) == 2


def spelled(message):
    """As rLLM's parser writes a message, which for a tool's is not as our template does."""
    role = "user" if message["role"] == "tool" else message["role"]
    return f"<|im_start|>{role}\n{message['content']}<|im_end|>\n"


def like_rllm(*, stepwise, results=("ok",) * 4):
    """It keeps a reply's text, encodes each message apart, and masks in a reply's whole ending."""
    asks = "<|im_start|>assistant\n"

    def play(self, task):
        messages, steps = [{"role": "user", "content": task["question"]}], []
        prompt, response, masks = self.tokenizer.encode(spelled(messages[0]) + asks), [], []
        for _ in range(3):
            request = {"prompt": "".join(map(spelled, messages)) + asks}
            text = self.completions[0](request)["choices"][0]["text"]
            messages.append({"role": "assistant", "content": text})
            steps.append(Step(list(messages)))
            messages.append({"role": "tool", "content": results[task["id"]]})
            for part, mask in ((f"{text}<|im_end|>\n", 1), (spelled(messages[-1]) + asks, 0)):
                response += (ids := self.tokenizer.encode(part))
                masks += [mask] * len(ids)
        times = {"steps": 3, "reward_time": None, "total_time": 1, "env_time": 0, "llm_time": 3}
        fields = {"trajectory_reward": 1 + task["id"], "metrics": times}
        if not stepwise:
            return trajectory(prompt, response, masks, **fields)
        times |= {"env_time": [], "llm_time": [1, 2]}
        return StepTrajectory(*[torch.tensor([])] * 3, steps=steps, **fields)

    return lambda self, tasks: [play(self, task) for task in tasks]


@pytest.mark.parametrize("stepwise", [False, True], ids=["Token", "Step"])
@pytest.mark.parametrize(
    "reply",
    [REPLY, [70, 71], "the answer", "\n\nthe answer"],
    ids=["as encoded", "cut off", "not as encoded", "joins the header"],
)
def test_a_plugin_like_rllms_trains_just_what_was_sampled_after_what_was_read(reply, stepwise):
    policy = scripted_policy(reply)
    policy.codec.tokenizer.add_tokens(["\n\n\n"])
    done = run(like_rllm(stepwise=stepwise), policy, stepwise=stepwise)[0]
    [sampled] = {tuple(turn.sampled_ids) for turn in done.turns}
    assert list(sampled) == asyncio.run(policy.sampler.sample(None)).ids
    assert [len(turn.logprobs) for turn in done.turns] == [len(sampled)] * 3
    read = [prompt_of(done.turns, index) for index in range(3)]
    assert read == [request.prompt_ids for request in policy.sampler.requests[:3]]
    assert (done.metrics["env_time"], done.metrics["llm_time"]) == (0, 3)
    if not stepwise and not isinstance(reply, str):
        assert [turn.parent for turn in done.turns] == [None, 0, 1]


def test_a_reply_that_was_encoded_again_and_cut_short_is_trained_as_sampled():
    def generate(self, tasks):
        self.completions[0]({"prompt": "hello"})
        return [trajectory(*map(self.tokenizer.encode, ("hello", "the answer")))] * len(tasks)

    policy = scripted_policy("the answer is what")
    [turn] = run(generate, policy)[0].turns
    assert policy.codec.decode(turn.sampled_ids) == "the answer"
    assert len(turn.sampled_ids) == len(turn.logprobs) == len("the answer")


def test_steps_without_stepwise_are_refused_with_the_key():
    assert "needs agent.stepwise" in run(like_rllm(stepwise=True))[0].failure.detail


@pytest.mark.parametrize("stepwise", [False, True], ids=["Token", "Step"])
def test_an_overflow_gets_its_groups_lowest_reward_and_spares_the_batch(stepwise):
    generate = like_rllm(stepwise=stepwise, results=["ok", "x y " * 999, "ok", "ok"])
    [group] = grade_overflows([Group(run(generate, stepwise=stepwise))])
    found = [(e.reward, e.overflowed, len(e.turns)) for e in group.episodes]
    assert found == [(1, False, 3), (1, True, 1), (3, False, 3), (4, False, 3)]


def test_an_overflow_is_found_where_the_empty_reply_has_no_token():
    def generate(self, tasks):
        prompt, first = self.tokenizer.encode("hello"), self.completions[0]({"prompt": "hello"})
        text = f"hello{first['choices'][0]['text']}<|im_end|>{'x y ' * 999}"
        [choice] = self.completions[0]({"prompt": text, "max_tokens": -5})["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", "length")
        rest = self.tokenizer.encode(text)[len(prompt) :]
        masks = [1] * 3 + [0] * (len(rest) - 3)
        return [trajectory(prompt, rest, masks), *[trajectory(prompt + rest)] * 3]

    overflowed, no_turn, *_ = run(generate)
    assert (overflowed.failed_by_overflow, no_turn.failed_by_overflow) == (True, False)
    assert "rollout.max_context_tokens" in no_turn.failure.detail


def test_a_plugin_that_never_stops_at_a_full_context_gets_an_error():
    def generate(self, tasks):
        while True:
            self.completions[0]({"prompt": "x y " * 20})

    assert run(generate, scripted_policy(context_tokens=9))[0].failure.cause == "ContextFullError"


@pytest.mark.slow
def test_waiting_for_the_sampler_does_not_count_against_the_time_limit():
    class Queued:
        async def sample(self, request):
            await asyncio.sleep(1.5)
            return await policy.sampler.sample(request)

    def generate(self, tasks):
        return [from_response(self, self.completions[0]({"prompt": "hello"}))] * len(tasks)

    policy = scripted_policy(REPLY)
    assert run(generate, replace(policy, sampler=Queued()), timeout_s=1)[0].status == "ok"


@pytest.mark.parametrize("stepwise", [False, True], ids=["Token", "Step"])
def test_a_secret_in_a_tools_result_is_neither_read_nor_trained(stepwise, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "sk-made-up-0123456789")
    policy = scripted_policy(REPLY)
    done = run(like_rllm(stepwise=stepwise, results=[secret] * 4), policy, stepwise=stepwise)[0]
    read = [request.prompt_ids for request in policy.sampler.requests]
    assert not any(secret in policy.codec.decode(ids) for ids in read)
    if stepwise:
        assert [prompt_of(done.turns, index) for index in range(3)] == read[:3]
    else:
        assert (done.turns, "the secret in MY_API_KEY" in done.failure.detail) == ([], True)
