from hypothesis import given
from hypothesis import strategies as st

from reducer.explain import first_release

RELEASES = [f"1.{minor}.0" for minor in range(10, 33)]


@given(st.data())
def test_skipped_releases_are_named_and_never_counted(data):
    first, known, last = sorted(data.draw(st.lists(st.sampled_from(RELEASES), min_size=3, max_size=3)))
    broken = data.draw(st.sets(st.sampled_from(RELEASES))) - {known}
    history = first_release.search(RELEASES, known, lambda r: "no CUDA" if r in broken else first <= r <= last)
    usable = [release for release in RELEASES if release not in broken]
    assert history.first_bad == min(release for release in usable if release >= first)
    assert history.last_good == max((release for release in usable if release < first), default=None)
    assert history.latest_fails == (usable[-1] <= last)
    assert history.first_fixed == min((release for release in usable if release > last), default=None)
    assert history.skipped.keys() <= broken and broken.isdisjoint(history.tried)
