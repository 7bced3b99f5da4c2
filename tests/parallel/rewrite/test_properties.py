import itertools

import torch
from hypothesis import given, strategies as st

from shardwright.common.ranges import even_ranges
from shardwright.parallel.rewrite.partition import balance, fill_counts
from shardwright.parallel.rewrite.placement import Placement, Shard, Split
from shardwright.parallel.rewrite.splits import split_heads, split_tokens


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_no_other_cut_has_a_cheaper_slowest_stage(costs, data):
    parts = data.draw(st.integers(1, len(costs)))

    def slowest(stops):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *stops]))

    lengths = balance(costs, parts)
    assert (len(lengths), sum(lengths), min(lengths) > 0) == (parts, len(costs), True)
    best = min(slowest([*cuts, len(costs)]) for cuts in itertools.combinations(range(1, len(costs)), parts - 1))
    assert slowest(list(itertools.accumulate(lengths))) == best


@given(st.lists(st.sampled_from([-1, 1, 2, 5]), max_size=5), st.integers(0, 20))
def test_each_minus_one_takes_an_equal_share(wanted, spare):
    wanted = [*wanted, -1]
    counts = fill_counts(wanted, sum(map(abs, wanted)) + spare, len(wanted))
    shares = [count for count, asked in zip(counts, wanted, strict=True) if asked == -1]
    assert sum(counts) == sum(map(abs, wanted)) + spare
    assert max(shares) - min(shares) <= 1
    assert all(asked in (-1, count) for count, asked in zip(counts, wanted, strict=True))


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_query_head_is_on_one_rank_with_its_key_head(keys, group, data):
    heads = split_heads(keys * group, keys, data.draw(st.integers(1, keys * group)))
    assert [query for queries, _ in heads for query in queries] == list(range(keys * group))
    for queries, own in heads:
        assert [own[i // (len(queries) // len(own))] for i in range(len(queries))] == [q // group for q in queries]


@given(st.integers(8, 60000), st.integers(1, 8), st.sampled_from([1, 8, 64]))
def test_each_token_is_on_one_rank(tokens, ranks, multiple):
    runs = split_tokens(tokens, ranks, multiple)
    assert [0, *(run.stop for run in runs)] == [*(run.start for run in runs), tokens]
    assert all(runs)
    assert tokens < ranks * multiple or all(run.start % multiple == 0 for run in runs)


@given(*(st.integers(*ends) for ends in [(1, 4), (1, 5), (1, 3), (4, 9), (0, 1), (0, 1)]), st.booleans())
def test_shards_gather_to_the_whole(ranks, shards, packed, width, dim, by, cut):
    whole = torch.arange(packed * width * 3).view(packed * width, 3).movedim(0, dim)
    runs = tuple(
        tuple(range(part * width + run.start, part * width + run.stop) for part in range(packed))
        for run in even_ranges(width, ranks)
    )
    placement = Placement(("w",), tuple(whole.shape), Split(dim, runs) if cut else None, Shard("shard", shards, by))
    found = torch.zeros_like(whole)
    times = torch.zeros_like(whole)
    for rank in {placement.first_replica(rank) for rank in range(ranks)}:
        for shard, own in enumerate(placement.take(whole, rank).chunk(shards, by)):
            assert own.shape == placement.local_shape(rank, shard)
            for box in placement.boxes(rank, shard):
                found[box.whole] = own[box.local]
                times[box.whole] += 1
    assert torch.equal(found, whole)
    assert (times == 1).all()
