"""Render the whole receipt, for a private page and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from typing import Any

from ..privacy import receipt
from ..privacy.receipt import Disclosure, Item
from ..values import policy
from . import layout, wording

# The reasons are in the order in which the model's owner should read them.
REASONS = {
    policy.REAL: "Real values. No others would do, and --allow-real-values lets them stay.",
    policy.SIZE: "Sizes. With other numbers in their place, the model failed or a shape changed.",
    receipt.STATISTIC: "Statistics of your values, from which the shared ones were drawn.",
    receipt.SHAPE: "The dimensions of tensors, and the number of runs.",
    policy.SETTING: "Attributes that choose a variant of an operator: small whole numbers, types and its own words.",
    policy.PUBLIC: "Numbers that everybody uses.",
    receipt.CHANCE: "Values that ortreduce chose, and that also occur somewhere in your model or inputs.",
}
HEADINGS = ("In the shared files", "In your model", "What", "Values")


def section(told: Disclosure, items: Sequence[Item]) -> str:
    """Return the HTML that says what the shared files disclose, and lists each item under its reason."""
    parts = [
        "<h2>What the shared files still tell</h2>",
        layout.html_table(wording.disclosure(told, in_full=True)),
        "<h2>Receipt</h2><p>Every number and word in the shared files that is also yours, by the reason for it.</p>",
    ]
    for reason, explanation in REASONS.items():
        rows = [(item.where, item.yours, item.what, ", ".join(item.texts)) for item in items if item.reason == reason]
        if rows:
            parts.append(f"<h3>{escape(explanation)}</h3>{layout.html_table(rows, HEADINGS)}")
    return "\n".join(parts)


def as_json(told: Disclosure, items: Sequence[Item]) -> dict[str, Any]:
    """Return the disclosure and the receipt as JSON.

    Values are texts, since JSON has no infinity, and its readers round large whole numbers.
    """
    listed = [
        {"where": item.where, "yours": item.yours, "what": item.what, "reason": item.reason, "values": item.texts}
        for item in items
    ]
    return {**asdict(told), "receipt": listed}
