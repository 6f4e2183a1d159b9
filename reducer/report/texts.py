"""Word what --generate has found: both texts, the token at which they part, and how clear the lead was."""

from collections.abc import Sequence
from typing import Any

from ..explain.texts import Parting, Texts
from . import wording
from .layout import Rows

MOST_CHARACTERS = 400


def verdict(texts: Texts) -> str:
    """Return the few words that say whether the text is the same."""
    worst, total = texts.worst, len(texts.partings)
    if not worst.is_clear:
        same = "the same text" if total == 1 else f"the same {total} texts"
        return f"it writes {same}" + ("" if worst.step is None else ", except at a near tie")
    if total == 1:
        return f"it writes another text from step {worst.step} on"
    tied = sum(one.step is not None and not one.is_clear for one in texts.partings)
    more = f", and for {tied} more only at a near tie" if tied else ""
    return f"it writes another text for {sum(one.is_clear for one in texts.partings)} of {total} prompts{more}"


def rows(texts: Texts) -> Rows:
    """Return the rows that show the worst pair of texts."""
    worst = texts.worst
    prompt = [("Prompt", worst.name)] if len(texts.partings) > 1 else []
    if worst.step is None:
        return [*prompt, ("Text", f"{_quote(worst.expected, texts)} ({wording.count(len(worst.expected), 'token')})")]
    is_cut = worst.pick and len(worst.actual) == worst.step + 1 < len(worst.expected)
    cut = " and so on" if is_cut and worst.actual[-1] not in texts.language.end_tokens else ""
    both = [("Expected", _quote(worst.expected, texts)), ("Actual", _quote(worst.actual, texts) + cut)]
    return [*prompt, *both, ("They part", _describe_parting(worst, texts))]


def _describe_parting(parting: Parting, texts: Texts) -> str:
    where, pick = f"at step {parting.step}, counted from 0", parting.pick
    if pick is None:
        return f"{where}, where the target gives no token."
    expected, actual = (_quote([token], texts) for token in (pick.expected, pick.actual))
    choice = f"{where}: {actual} in the place of {expected}, which led by {pick.lead:.2g} in the true logits."
    if not pick.is_clear:
        ties = wording.count(parting.near_ties, "near tie")
        return f"{choice} That is a near tie. Fed the expected tokens, the target differs only at {ties}."
    if parting.near_ties:
        return f"{choice} After {wording.count(parting.near_ties, 'earlier near tie')}, it was fed the expected token."
    return f"{choice} That is no near tie."


def _quote(tokens: Sequence[int], texts: Texts) -> str:
    """Return the tokens as a quoted text, or as their numbers where there is no tokenizer."""
    text = texts.language.decode(tokens)
    shown = str(list(tokens)) if text is None else repr(text)
    return shown if len(shown) <= MOST_CHARACTERS else f"{shown[:MOST_CHARACTERS]} ..."


def as_json(texts: Texts | None) -> dict[str, Any] | None:
    """Return the worst pair of texts, with all pairs under `prompts`."""
    if texts is None:
        return None

    def of_prompt(parting: Parting) -> dict[str, Any]:
        return {
            "name": parting.name,
            "first_difference": parting.step,
            "near_tie": parting.step is not None and not parting.is_clear,
            "lead": wording.finite(parting.pick.lead) if parting.pick else None,
            "expected": list(parting.expected),
            "actual": list(parting.actual),
            "expected_text": texts.language.decode(parting.expected),
            "actual_text": texts.language.decode(parting.actual),
        }

    return {**of_prompt(texts.worst), "prompts": list(map(of_prompt, texts.partings))}
