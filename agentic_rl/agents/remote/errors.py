"""What an API's error means. Providers differ in their statuses, so the words count too."""

import math
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import openai

_BAD_KEY = re.compile(r"api.?key.{0,20}(invalid|not valid|expired)|(invalid|valid) api.?key", re.I)
_BAD_MODEL = re.compile(
    r"model.{0,80}(not exist|not found)|(unknown|invalid|no such) model|model.?not.?found", re.I
)
_FULL_CONTEXT = re.compile(r"context.length|maximum context|input (length|token count)", re.I)
_PASSING = (408, 409, 429)


class MalformedResponseError(openai.OpenAIError):
    """A success whose body is no completion, as from a proxy or a connection that broke."""


class StalledError(openai.OpenAIError):
    pass


def status_of(error: openai.OpenAIError) -> int:
    """0 where there was no answer."""
    return getattr(error, "status_code", 0)


def hopeless_cause(error: openai.OpenAIError, model: str, *, is_known_good: bool) -> str | None:
    """Why no later call could succeed either, in words that follow the API's name."""
    status, said = status_of(error), str(error)
    if status == 402 or getattr(error, "code", None) == "insufficient_quota":
        return "says that the account is out of credit"
    # With a key that has worked, a 403 is about one prompt.
    is_forbidden = status == 403 and not is_known_good
    if status == 401 or is_forbidden or (status in (400, 403) and _BAD_KEY.search(said)):
        return "refuses the key"
    if status == 404 or (status == 400 and _BAD_MODEL.search(said)):
        return f"does not know the model {model}, or is not the API's URL"
    return None


def may_pass(error: openai.OpenAIError) -> bool:
    return not 400 <= status_of(error) < 500 or status_of(error) in _PASSING


def is_full_context(error: openai.OpenAIError) -> bool:
    return status_of(error) == 400 and bool(_FULL_CONTEXT.search(str(error)))


def wants_newer_limit_name(error: openai.OpenAIError) -> bool:
    """OpenAI's reasoning models refuse `max_tokens`, and other providers know only that."""
    return (
        status_of(error) == 400
        and "'max_tokens'" in (said := str(error))
        and "max_completion_tokens" in said
    )


def retry_after_s(error: openai.OpenAIError) -> float | None:
    """The header holds seconds, or a date."""
    if not isinstance(error, openai.APIStatusError):
        return None
    value = error.response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value)) if math.isfinite(float(value)) else None
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
