"""The known providers of models, and which key may go to which URL."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import declare_secret
from agentic_rl.services.http import origin, shown


class Provider(NamedTuple):
    name: str
    own_url: str | None = None
    model: str | None = None  # an alias that follows new versions, where the provider has one
    usual_key: str | None = None  # the variable that its own documentation names

    @property
    def prefix(self) -> str:
        return re.sub(r"\W", "_", self.name).upper()

    @property
    def url(self) -> str | None:
        return os.environ.get(f"{self.prefix}_BASE_URL") or self.own_url

    @property
    def key_variable(self) -> str:
        names = list(filter(None, [f"{self.prefix}_API_KEY", self.usual_key]))
        return next(filter(os.environ.get, names), names[0])

    def is_at(self, url: str) -> bool:
        return origin(url) in map(origin, filter(None, (self.url, self.own_url)))


_OPENAI = Provider("openai", "https://api.openai.com/v1", "gpt-4.1-mini")
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
PROVIDERS = (
    _OPENAI,
    Provider("deepseek", "https://api.deepseek.com", "deepseek-flash"),
    Provider(
        "qwen",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "qwen-plus",
        "DASHSCOPE_API_KEY",
    ),
    Provider(
        "gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "gemini-flash-latest"
    ),
)


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible API's URL, and the credentials that go to it."""

    url: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    key_variable: str | None = None

    @classmethod
    def find(cls, base_url: str | None, api_key_env: str | None) -> "Endpoint":
        """The endpoint with the key in `api_key_env`, or else a known provider's own, or none."""
        url = checked_url(base_url or _OPENAI.url or "")
        if "@" in urlsplit(url).netloc:
            raise UserError("the API's URL holds a password, which would be saved with the config")
        own = (provider.key_variable for provider in PROVIDERS if provider.is_at(url))
        if not (variable := api_key_env or next(own, None)):
            return cls(url)
        headers = {"Authorization": f"Bearer {read_key(variable)}"}
        if _OPENAI.is_at(url):
            headers |= {k: v for k, name in _OPENAI_HEADERS.items() if (v := os.environ.get(name))}
        return cls(url, headers, variable)

    def route(self, path: str) -> str:
        """The URL of a path below the API's, with the same query."""
        parts = urlsplit(self.url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{path}").geturl()


def checked_url(url: str) -> str:
    try:
        scheme, host, _ = origin(url)
    except ValueError:
        raise UserError("a service's URL has an invalid host or port") from None
    if scheme not in ("http", "https") or not host:
        written = shown(url) if "://" in url else url.rpartition("@")[2].partition("?")[0]
        raise UserError(f"the URL {written} must begin with http:// or https://, and name a host")
    return url


def read_key(variable: str) -> str:
    """The key in a variable, which from now on is hidden in all output."""
    if not (key := os.environ.get(variable, "").strip()):
        raise UserError(
            f"the variable {variable} holds no key; export it, or put it in a .env file"
        )
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the key in {variable} has a character that no key has; copy it again")
    declare_secret(variable)
    return key
