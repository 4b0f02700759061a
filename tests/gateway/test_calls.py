"""A request's schema, `prefill`, `train` and own limit, in each API."""

import json
from dataclasses import replace
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.gateway.test_episodes import HI, SHOUT, ask, client, episode
from tests.gateway.test_online import served
from tests.support.local import make_sampler
from tests.support.scripted import SETTINGS, scripted_policy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # text completions, by their SDK

CLOSED = {"additionalProperties": False}
ASKS = {
    "chat": lambda chat, **body: ask(chat, extra_body=body).choices[0].message.content,
    "text": lambda chat, **body: (
        client(chat).completions.create(model="m", prompt="hi ", extra_body=body).choices[0].text
    ),
    "responses": lambda chat, **body: (
        client(chat).responses.create(model="m", input="hi", extra_body=body).output_text
    ),
    "messages": lambda chat, **body: (
        client(chat, anthropic.Anthropic)
        .messages.create(model="m", messages=HI, max_tokens=8, extra_body=body)
        .content[0]
        .text
    ),
}


class Verdict(BaseModel):
    grade: Literal["good", "bad"]
    sure: bool


@pytest.mark.slow
def test_each_sdk_parses_what_a_random_model_writes(tiny):
    def agent(task, chat):
        own, claude = client(chat), client(chat, anthropic.Anthropic)
        asked = {"model": "m", "messages": HI, "max_tokens": 60}
        verdicts = [
            own.chat.completions.parse(**asked, response_format=Verdict).choices[0].message.parsed,
            own.responses.parse(
                model="m", input="hi", max_output_tokens=60, text_format=Verdict
            ).output_parsed,
        ]
        format = {"type": "json_schema", "schema": Verdict.model_json_schema() | CLOSED}
        message = claude.messages.create(**asked, output_config={"format": format})
        verdicts.append(Verdict.model_validate_json(message.content[0].text))
        assert ASKS["chat"](chat, response_format={"type": "json_object"}).startswith("{")
        return sum(isinstance(verdict, Verdict) for verdict in verdicts)

    assert episode(agent, replace(scripted_policy(), sampler=make_sampler(tiny()))).reward == 3


@pytest.mark.parametrize("api", ASKS)
def test_a_prefill_begins_the_answer_and_a_side_call_stays_greedy(api):
    def agent(task, chat):
        assert ASKS[api](chat, prefill="Well, ", temperature=0) == "Well, yes"
        assert ASKS[api](chat, train=False, temperature=0) == "aside"
        return 0

    done = episode(agent, policy := scripted_policy("yes", "aside"))
    assert [(t.train, t.settings.temperature) for t in done.turns] == [(True, 0.7), (False, 0)]
    assert policy.codec.decode(done.turns[0].context_ids).endswith("Well, ")
    assert done.messages[-1]["content"].endswith("yes")


@pytest.mark.parametrize(
    ("api", "body", "message"),
    [
        ("chat", {"response_format": {"type": "json_schema"}}, "needs a schema"),
        ("chat", {"response_format": {"type": "json_object"}, "tools": SHOUT}, "cannot have tools"),
        ("chat", {"response_format": {"type": "json_object"}, "stop": "}"}, "cannot have stop"),
        ("chat", {"train": "no"}, "train"),
        ("text", {"response_format": {"type": "json_object"}}, "response_format"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "used"),
        (
            "messages",
            {"prefill": "a", "messages": [*HI, {"role": "assistant", "content": "b"}]},
            "both",
        ),
    ],
)
def test_what_cannot_be_honoured_gets_400(api, body, message):
    def agent(task, chat):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=message):
            ASKS[api](chat, **body)
        return len(ask(chat).choices)

    assert episode(agent, scripted_policy()).metrics == {"refused_calls": 1}


@pytest.mark.parametrize(("less", "status"), [(1, "ok"), (0, "truncated"), (-1, "truncated")])
def test_only_a_limit_below_the_runs_is_the_clients_own(less, status):
    def agent(task, chat):
        return len(ask(chat, max_tokens=SETTINGS.max_new_tokens - less).choices)

    assert episode(agent, scripted_policy([70, 71])).status == status


@pytest.mark.slow
def test_a_served_model_keeps_a_schema_for_training_and_no_side_call(tiny, tmp_path):
    async def work(client, feed):
        feed.admit(1)
        asked = {"model": "m", "messages": HI, "response_format": Verdict}
        aside = await client.chat.completions.parse(**asked, extra_body={"train": False})
        main = await client.chat.completions.parse(**asked)
        return [await feed.rate(answer.id, 1.0) for answer in (aside, main)], await feed.take()

    policy = replace(scripted_policy(), sampler=make_sampler(tiny()))
    verdicts, [group] = served(policy, tmp_path, work)
    assert verdicts == ["unknown", "kept"]
    assert json.loads(group.episodes[0].turns[0].settings.constraint.schema)["title"] == "Verdict"
