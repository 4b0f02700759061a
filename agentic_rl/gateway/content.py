"""A message's content, in any of the APIs."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, TypeAdapter, ValidationInfo

from agentic_rl.agents.messages import normalised_message
from agentic_rl.gateway.fields import BY_TYPE, Fields, Json
from agentic_rl.gateway.images import checked_part


class Text(Fields):
    INERT = """
        cache_control prompt_cache_breakpoint annotations citations logprobs parsed parsed_output
    """

    type: Literal["text", "input_text", "output_text"]
    text: str


class _Url(Fields):
    INERT = "detail"

    url: str


class _Source(Fields):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Image(Fields):
    INERT = "cache_control prompt_cache_breakpoint detail uuid"
    REFUSED = {"file_id": None, "transformations": None}

    type: Literal["image", "image_url", "input_image"]
    image_url: _Url | str | None = None
    source: _Source | None = None
    path: Any = None  # these two are `chat.complete`'s, for `checked_part` to refuse
    image: Any = None


_PARTS = TypeAdapter(list[Annotated[Text | Image, BY_TYPE]])


def as_content(parts: list[Text | Image]) -> str | list[Json]:
    """Returns text, or a list of parts if there is an image among them."""
    plain = [checked_part(part.model_dump(exclude_unset=True)) for part in parts]
    return normalised_message({"role": "user", "content": plain}, "content")["content"]


def _validated(content: Any, info: ValidationInfo) -> str | list[Json]:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
    return as_content(_PARTS.validate_python(content, context=info.context))


Content = Annotated[Any, PlainValidator(_validated)]  # as `as_content` returns it
