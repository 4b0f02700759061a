"""Ids as text, token by token."""

from functools import cache, lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from agentic_rl.report.run_files import TOKENIZER_FILE, RunFiles

_BROKEN = "\ufffd"
_MOST_BYTES = 4  # of one character, so also the most tokens that it can take


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so something must come first.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._token = cache(self._spell_token)
        self.text = lru_cache(maxsize=256)(self._spell)  # a group's members share their prompt

    def tokens(self, ids: list[int]) -> list[str]:
        """Each token's text. Of the tokens that share a character, only the last has text."""
        texts, first = list(map(self._token, ids)), 0
        if _BROKEN not in "".join(texts):
            return texts
        while first < len(ids):
            count = self._tokens_to_finish(ids[first : first + _MOST_BYTES])
            if count > 1:
                whole = self.text(tuple(ids[first : first + count]))
                texts[first : first + count] = [*[""] * (count - 1), whole]
            first += count
        return texts

    def _tokens_to_finish(self, ids: list[int]) -> int:
        """How many tokens make the first one's text whole: 1 if it is whole, or if none do."""
        if not self._token(ids[0]).endswith(_BROKEN):
            return 1
        counts = range(2, len(ids) + 1)
        return next((n for n in counts if _BROKEN not in self.text(tuple(ids[:n]))), 1)

    def _spell_token(self, id: int) -> str:
        """A token's text, or its number if the model has more ids than its tokenizer."""
        return self._spell((id,)) if self._tokenizer.id_to_token(id) else f"⟨{id}⟩"

    def _spell(self, ids: tuple[int, ...]) -> str:
        text = self._tokenizer.decode([*self._anchor, *ids], skip_special_tokens=False)
        return text[self._anchor_length :]


def find_speller(run: RunFiles) -> Speller | None:
    folders = [run.folder, run.folder / "export"]
    if (model := Path(run.config.get("model.path", ""))).is_absolute():
        folders.append(model)
    for file in (folder / TOKENIZER_FILE for folder in folders):
        try:
            if file.is_file():
                return Speller(Tokenizer.from_file(str(file)))
        except Exception as error:  # tokenizers raises nothing narrower
            run.note(file, str(error))
    return None
