"""Which rank trains which clients. A round lasts as long as its busiest rank."""

import heapq

_EVEN_ENOUGH = 1.02
_MOST_CLIENTS_TO_SWAP = 200


def spread(sizes: dict[int, int], ranks: int) -> list[list[int]]:
    """Each rank's clients, largest first. Rank 0 has the largest of all, whatever the number of ranks."""
    place = {client: n for n, client in enumerate(sorted(sizes, key=lambda client: -sizes[client]))}
    loads, turns = [(0, rank) for rank in range(ranks)], [list[int]() for _ in range(ranks)]
    for client in place:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[client], rank))
        turns[rank].append(client)
    while len(sizes) <= _MOST_CLIENTS_TO_SWAP and _relieve_busiest(turns, sizes):
        pass
    turns = [sorted(clients, key=place.__getitem__) for clients in turns]
    return sorted(turns, key=lambda clients: place[clients[0]] if clients else len(place))


def _relieve_busiest(turns: list[list[int]], sizes: dict[int, int]) -> bool:
    """Makes the swap that helps most, if any does. With a few clients a rank, largest first is often 10% off."""
    loads = [sum(sizes[client] for client in clients) for clients in turns]
    most = max(loads)
    if most <= _EVEN_ENOUGH * sum(loads) / len(loads):
        return False
    busiest = turns[loads.index(most)]
    load, rank, given, taken = min(
        (max(most - (moved := sizes[given] - sizes[taken]), loads[rank] + moved), rank, given, taken)
        for given in busiest
        for rank, clients in enumerate(turns)
        for taken in clients
    )
    if load < most:
        busiest[busiest.index(given)], turns[rank][turns[rank].index(taken)] = taken, given
    return load < most
