"""Find the first release that fails, among some that cannot be tried."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass
class History:
    first_bad: str | None = None
    last_good: str | None = None
    latest: str | None = None  # the newest release that could be tried
    latest_fails: bool | None = None
    tried: dict[str, bool] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason


def search(releases: Sequence[str], known_bad: str, fails: Callable[[str], bool | str]) -> History:
    """`releases` go from old to new. `fails` gives the reason where it cannot tell."""
    history = History()

    def verdict(release: str) -> bool | None:
        if release not in history.tried and release not in history.skipped:
            answer = fails(release)
            if isinstance(answer, str):
                history.skipped[release] = answer
            else:
                history.tried[release] = answer
        return history.tried.get(release)

    history.latest = next((release for release in reversed(releases) if verdict(release) is not None), None)
    history.latest_fails = history.tried.get(history.latest or "")
    anchors = [
        release for release in (known_bad, history.latest) if release in releases and release and verdict(release)
    ]
    if not anchors:
        return history
    history.first_bad = min(anchors, key=releases.index)
    open_range = list(releases[: releases.index(history.first_bad)])
    while open_range:
        middle = len(open_range) // 2
        release = open_range[middle]
        if verdict(release) is None:
            del open_range[middle]
        elif verdict(release):
            history.first_bad, open_range = release, open_range[:middle]
        else:
            history.last_good, open_range = release, open_range[middle + 1 :]
    return history
