"""What OpenAI's APIs share: functions, formats and log-probs."""

from typing import Annotated, Literal

from pydantic import Field

from agentic_rl.agents.call_options import ScoredToken
from agentic_rl.agents.schemas import ANY_OBJECT
from agentic_rl.gateway.fields import Fields, Json
from agentic_rl.gateway.offer import Tool

Alternatives = Annotated[int, Field(ge=0, le=20)]  # as OpenAI and vLLM allow
Mode = Literal["auto", "none", "required"]


class Function(Fields):
    INERT = "cache_control"

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _Schema(Fields):
    INERT = "name description strict"  # it is always enforced, and never shown

    given: Json | None = Field(None, alias="schema")


class Format(_Schema):
    """What an answer must be. A chat completion nests the schema, and a response does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def as_schema(self) -> Json | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if (schema := (self.json_schema or self).given) is None:
            raise ValueError("the format json_schema needs a schema")
        return schema


def text_of(token: ScoredToken) -> str:
    return token.spelling.decode(errors="replace")


def logprob_entries(tokens: tuple[ScoredToken, ...]) -> list[Json]:
    def entry(token: ScoredToken) -> Json:
        return {"token": text_of(token), "logprob": token.logprob, "bytes": list(token.spelling)}

    return [entry(t) | {"top_logprobs": list(map(entry, t.alternatives))} for t in tokens]
