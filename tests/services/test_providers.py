import asyncio
import os

import pytest

from agentic_rl.chat_models import api_settings
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.services.api import Api
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.services.providers import PROVIDERS, Endpoint
from tests.support.jobs import REPOSITORY
from tests.support.remote import HI
from tests.support.services import completion, refusal, service


@pytest.fixture(autouse=True)
def variables(no_variables):
    names = ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "DASHSCOPE_API_KEY", "MINE")
    own = {name: f"secret-{name}" for name in names} | {"OPENAI_CUSTOM_HEADERS": "A: secret-A"}
    os.environ.update(own)


def call(**model):
    settings = api_settings(ModelConfig(path="m", **model), ApiConfig())
    asyncio.run(Api(settings, None).complete({"messages": HI}))


@pytest.mark.parametrize(("variable", "sent"), [(None, []), ("MINE", ["Bearer secret-MINE"])])
def test_another_host_gets_only_the_key_that_is_named(variable, sent):
    with service(lambda _: completion("a")) as (url, heard):
        call(base_url=f"{url}/v1/?version=2", api_key_env=variable)
    [(headers, _)] = heard
    assert [value for value in headers.values() if "secret" in value] == sent
    assert headers["Path"] == "/v1/chat/completions?version=2"


def test_a_host_that_wanted_a_key_comes_with_the_remedy():
    with (
        service(lambda _: refusal(401, "no")) as (url, _),
        pytest.raises(UserError, match=r"none was sent.*api_key_env"),
    ):
        call(base_url=url)


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        (None, "OPENAI_API_KEY"),
        ("https://API.openai.com:443/v1/", "OPENAI_API_KEY"),
        ("https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example/v1", None),
    ],
)
def test_a_providers_own_url_gets_its_key(url, variable):
    endpoint = Endpoint.find(url, None)
    assert endpoint.key_variable == variable
    assert ("OpenAI-Organization" in endpoint.headers) == (variable == "OPENAI_API_KEY")
    assert "secret" not in repr(endpoint)


def test_a_key_follows_its_own_base_url_variable_and_no_other():
    os.environ["OPENAI_BASE_URL"] = "http://localhost:1/v1"
    assert Endpoint.find(None, None).key_variable == "OPENAI_API_KEY"
    assert Endpoint.find("http://localhost:2/v1", None).key_variable is None
    with pytest.raises(UserError, match="DEEPSEEK_API_KEY holds no key"):
        Endpoint.find("https://api.deepseek.com", None)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"base_url": "localhost:8000"}, "must begin with http"),
        ({"base_url": "http://localhost:port"}, "invalid host or port"),
        ({"base_url": "http://me:secret@localhost"}, "holds a password"),
        ({"extra_body": {"stream": True}}, "cannot set `stream`"),
        ({"extra_body": {"temperature": 1}}, "use rollout.temperature"),
    ],
)
def test_bad_settings(model, said):
    with pytest.raises(UserError, match=said):
        api_settings(ModelConfig(path="m", **model), ApiConfig())


def test_the_docs_name_each_profiles_model():
    page = (REPOSITORY / "docs/remote.md").read_text()
    assert [p.name for p in PROVIDERS if f"| `{p.model}` |" not in page] == []
