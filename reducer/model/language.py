"""Read the files that come with a language model: its tokenizer and its settings. All of them are private."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UsageError

TOKENIZER = "tokenizer.json"
NEEDS_TOKENIZERS = '--prompt needs the package tokenizers, before 1.0; install it with: pip install "tokenizers<1"'
SETTINGS = ("config.json", "genai_config.json", "generation_config.json")  # a later one overrides an earlier one
NESTED_SETTINGS = ("text_config", "model", "decoder")
# Where no settings name the end token, those of the tokenizer's special tokens that have such a name are taken.
USUAL_END_TOKENS = {"</s>", "<eos>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>"}


@dataclass(frozen=True)
class Language:
    """A language holds the files beside a model or one folder above it, or else those of the model's original."""

    models: Sequence[Path]

    def _find(self, name: str) -> Path | None:
        # A path is not resolved, since a download is a link into a folder of hashes.
        folders = [folder for model in self.models for folder in model.absolute().parents[:2]]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The entries of all settings files, with those about the decoder brought to the top."""
        found: dict[str, Any] = {}
        for path in filter(None, map(self._find, SETTINGS)):
            entries = _read_json(path)
            for key in NESTED_SETTINGS:
                entries |= entries[key] if isinstance(entries.get(key), dict) else {}
            found |= {key: value for key, value in entries.items() if value is not None}
        return found

    def size(self, *keys: str) -> int | None:
        """Return the first of these settings that is a whole number."""
        return next((self.settings[key] for key in keys if isinstance(self.settings.get(key), int)), None)

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a text. There are none if no file names them."""
        if (named := self.settings.get("eos_token_id")) is not None:
            tokens = named if isinstance(named, list) else [named]
            if not all(isinstance(token, int) for token in tokens):
                raise UsageError(f"eos_token_id is {named!r} in the files beside the model; write it as an integer")
            return tokens
        added = _read_json(path).get("added_tokens", []) if (path := self._find(TOKENIZER)) else []
        return [token["id"] for token in added if token.get("content") in USUAL_END_TOKENS]

    @cached_property
    def _tokenizer(self) -> Any:
        path = self._find(TOKENIZER)
        if path is None:
            raise UsageError(
                f"--prompt needs a {TOKENIZER} beside the model or one folder above it; "
                "put it there, or give input_ids with --inputs"
            )
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise UsageError(NEEDS_TOKENIZERS) from None
        if not hasattr(Tokenizer, "encode"):
            raise UsageError(NEEDS_TOKENIZERS)
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the package raises nothing more specific
            raise UsageError(f"cannot read {path}: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def encode(self, prompt: str, is_continued: bool) -> list[int]:
        """Return the prompt's tokens. One that `is_continued` gets no end token from the tokenizer."""
        try:
            encoded = self._tokenizer.encode(prompt)
        except TypeError:  # the command line had bytes that are no text in its encoding
            raise UsageError("--prompt holds characters that are not valid Unicode; type it again") from None
        if is_continued and encoded.special_tokens_mask[-1:] == [1] and encoded.ids[-1] in self.end_tokens:
            return encoded.ids[:-1]
        return encoded.ids

    def decode(self, tokens: Sequence[int]) -> str | None:
        """Return the text of these tokens, or None where no tokenizer can give it."""
        try:
            return self._tokenizer.decode(list(tokens), skip_special_tokens=False) or None
        except UsageError:
            return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"cannot read {path}: it is not valid JSON ({error})") from None
    return entries if isinstance(entries, dict) else {}
