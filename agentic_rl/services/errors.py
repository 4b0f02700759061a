"""What a model API's error means. Providers differ in their statuses, so the words count too."""

import re

from agentic_rl.errors import UserError
from agentic_rl.services.http import ServiceError

_BAD_KEY = re.compile(r"api.?key.{0,20}(invalid|not valid|expired)|(invalid|valid) api.?key", re.I)
_BAD_MODEL = re.compile(
    r"model.{0,80}(not exist|not found|no longer available|decommissioned|retired)"
    r"|(unknown|invalid|no such) model|model.?not.?found|supported API model names",
    re.I,
)
_NO_CREDIT = re.compile(
    r"Arrearage|FreeTierOnly|insufficient.balance|credit balance is too low|余额不足", re.I
)
# DashScope words its per-minute limit as OpenAI words an empty account, but for these.
_DASHSCOPE = re.compile(r"token-limit|Allocated quota|Throttling|aliyun|alibabacloud", re.I)
_FULL_CONTEXT = re.compile(
    r"context.(length|size|window|limit)|maximum context|input (length|token count)"
    r"|prompt is too long|model token limit|max_model_len|`inputs` tokens|must be at least 1, got",
    re.I,
)


class UnusableApiError(UserError):
    """No later call to this API could succeed, so the run stops."""


class MalformedResponseError(ServiceError):
    """A success whose body is no completion, as from a proxy or a connection that broke."""


class OverAllowanceError(ServiceError):
    """A call that is larger than a whole minute's allowance, so that waiting would not help."""

    may_pass = False


def hopeless_cause(error: ServiceError, model: str, *, has_answered: bool) -> str | None:
    """Why no later call could succeed either, in words that follow "the API"."""
    status, said = error.status, error.body
    if 300 <= status < 400:
        return "has moved"
    if 400 <= status < 500 and _is_out_of_credit(error, has_answered=has_answered):
        return "says that the account is out of credit"
    if status == 401 or (status in (400, 403) and _BAD_KEY.search(said)):
        return "refuses the key"
    if status in (404, 410) or (status == 400 and _BAD_MODEL.search(said)):
        return (
            f"does not know the model {model}, which may be retired, or is not at this URL; "
            "check both with the provider"
        )
    return None


def is_full_context(error: ServiceError) -> bool:
    return error.status in (400, 413, 422) and bool(_FULL_CONTEXT.search(error.body))


def is_over_allowance(error: ServiceError) -> bool:
    return error.status in (413, 429) and "Request too large" in error.body


def is_throttle(error: ServiceError) -> bool:
    return error.status == 429 and error.may_pass


def _is_out_of_credit(error: ServiceError, *, has_answered: bool) -> bool:
    if error.status == 402 or _NO_CREDIT.search(error.body):
        return True
    # Where it is unclear, the call is tried again, and a quota that outlasts that stops the run.
    may_be_throttle = has_answered or error.retry_after_s or _DASHSCOPE.search(str(error))
    is_openai = "openai.com" in str(error)
    return "insufficient_quota" in error.body and (is_openai or not may_be_throttle)
