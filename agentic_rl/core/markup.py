"""Telling the added tokens that are markup from those that only spell text."""

import re

# Tokenizers also add runs of blanks, words and (Gemma's) HTML tags. Those are how they spell text.
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_HTML_TAG = re.compile(
    r"</?(a|b|i|s|u|em|strong|su[bp]|code|h[1-6]|t[dhr]|thead|tbody|tfoot|table|caption"
    r"|blockquote|html|body|img|span|div|ul|li|iframe|footer)>"
)


def is_tag(spelling: str) -> bool:
    return bool(_TAG.fullmatch(spelling)) and not _HTML_TAG.fullmatch(spelling)
