from hypothesis import given
from hypothesis import strategies as st

from reducer.search.minimize import smallest_subset


@given(st.integers(1, 70), st.sets(st.integers(0, 69), min_size=1, max_size=4))
def test_it_finds_exactly_the_items_that_are_needed(count, needed):
    found = smallest_subset(range(count), lambda items: needed <= set(items))
    assert found == (sorted(needed) if max(needed) < count else [])


def test_of_two_that_would_do_it_takes_the_earlier():
    assert smallest_subset(range(40), lambda items: 7 in items or 31 in items) == [7]
