"""Find the first release that fails and the first that is fixed, even if some releases cannot be tried."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass
class History:
    """A history holds what is known about a failure across releases."""

    first_bad: str | None = None
    last_good: str | None = None
    latest: str | None = None  # the newest release that could be tried
    latest_fails: bool | None = None
    first_fixed: str | None = None
    tried: dict[str, bool] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each release


def search(releases: Sequence[str], known_bad: str, fails: Callable[[str], bool | str]) -> History:
    """Bisect the `releases`, which go from old to new, for where the failure begins and ends.

    `fails` returns a reason instead of a bool for a release that it cannot try.
    """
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
    bad = min(anchors, key=releases.index)
    earlier = list(reversed(releases[: releases.index(bad)]))
    history.first_bad, history.last_good = _find_boundary(bad, earlier, verdict)
    if history.latest and history.latest_fails is False:
        later = releases[releases.index(bad) + 1 : releases.index(history.latest) + 1]
        _, history.first_fixed = _find_boundary(bad, list(later), verdict)
    return history


def _find_boundary(bad: str, beyond: list[str], verdict: Callable[[str], bool | None]) -> tuple[str, str | None]:
    """Return the last release that fails and the first that passes, going away from `bad` through `beyond`."""
    good = None
    while beyond:
        middle = len(beyond) // 2
        release = beyond[middle]
        if verdict(release) is None:
            del beyond[middle]
        elif verdict(release):
            bad, beyond = release, beyond[middle + 1 :]
        else:
            good, beyond = release, beyond[:middle]
    return bad, good
