"""The order in which a graph's nodes are converted."""

import heapq
from collections.abc import Collection, Sequence


def dependency_order(sources: Sequence[Collection[int]]) -> list[int]:
    """Each position after its `sources`, and otherwise as early as it can be.

    Those that are on a cycle, or after one, are left out. graphlib's sorter doesn't keep the given order.
    """
    users: list[list[int]] = [[] for _ in sources]
    for position, needed in enumerate(sources):
        for source in needed:
            users[source].append(position)
    unmet = [len(needed) for needed in sources]
    ready = [position for position, count in enumerate(unmet) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            unmet[user] -= 1
            if not unmet[user]:
                heapq.heappush(ready, user)
    return order
