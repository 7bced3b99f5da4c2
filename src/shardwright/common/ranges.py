"""Sharing things out evenly."""


def even_ranges(count: int, parts: int) -> list[range]:
    """`count` things in `parts` runs whose lengths differ by at most one, the longer ones first."""
    starts = [part * (count // parts) + min(part, count % parts) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]
