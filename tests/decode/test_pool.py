import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.decode.pool import PagePool

SIZE = 2


def visit(pool, tokens, salt=""):
    """A request that ends at once. Gives the tokens that it found cached."""
    lease = pool.acquire([*tokens, 0], salt, len(tokens))
    cached = lease.shared * SIZE
    pool.publish(lease, [*tokens, 0], len(tokens))
    pool.release(lease, "stop")
    return cached


PAGES = st.lists(st.integers(0, 1), min_size=1, max_size=5)


@settings(max_examples=100)
@given(st.lists(st.tuples(PAGES, st.sampled_from("ab")), max_size=25))
def test_hits_are_those_of_a_plain_lru_that_drops_tails_first(visits):
    pool, slow = PagePool(7, SIZE), collections.OrderedDict()
    for pages, salt in visits:
        prefixes = [(salt, *pages[: n + 1]) for n in range(len(pages))]
        hits = sum(prefix in slow for prefix in prefixes)
        assert visit(pool, [page for page in pages for _ in range(SIZE)], salt) == hits * SIZE
        for prefix in reversed(prefixes):
            slow[prefix] = slow.pop(prefix, None)
        while len(slow) > 7:
            slow.popitem(last=False)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 2), PAGES, st.booleans()), max_size=30))
def test_a_page_holds_what_its_users_expect_and_none_is_lost(events):
    pool, running, memory = PagePool(8, SIZE), {}, {}
    for row, pages, publishes in events:
        tokens = [*(page for page in pages for _ in range(SIZE)), 0]
        if row in running:
            lease, tokens = running.pop(row)
            pool.publish(lease, tokens, len(tokens) - 1)
            pool.release(lease)
        elif lease := pool.acquire(tokens, "", len(tokens) - 1):
            running[row] = lease, tokens
            for n in range(lease.shared, len(pages)):
                memory[lease.indices[n]] = tokens[: (n + 1) * SIZE]
            pool.publish(lease, tokens, (len(tokens) - 1) * publishes)
        for lease, tokens in running.values():
            expected = [tokens[: (n + 1) * SIZE] for n in range(len(lease.pages))]
            assert [memory[index] for index in lease.indices] == expected
        held = {index for lease, _ in running.values() for index in lease.indices}
        assert pool.in_use == len(held) and 0 not in held
    for lease, _ in running.values():
        pool.release(lease)
    assert sorted(pool.acquire([9], "", 8 * SIZE).indices) == list(range(1, 9))


def test_a_policy_chooses_among_the_leaves():
    class NewestFirst:
        time = 0

        def claims(self, ids, **ending):
            self.time += 1
            return [self.time] * len(ids)

        def priority(self, claim, *, now):
            return -claim

    pool = PagePool(4, SIZE, NewestFirst())
    for tokens in ([1] * 4, [2] * 4, [3] * 2):
        visit(pool, tokens)
    assert (visit(pool, [2] * 2), visit(pool, [1] * 4)) == (2, 4)
