"""The workers that have taken part in a run, which may be others than were planned."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from distributed.comm import get_address_host

from dask_distspmm.plan.network import Network


class Roster:
    """Their addresses, node by node."""

    def __init__(self, addresses: Sequence[str], network: Network) -> None:
        self.planned = network
        self.nodes = [
            list(addresses[first : first + size])
            for first, size in zip(network.firsts, network.sizes, strict=True)
            if addresses
        ]
        #: A number for each address, in the order in which they became known.
        self.known = {address: n for n, address in enumerate(addresses)}

    def admit(self, address: str, alive: Container[str]) -> int:
        """A worker that the plan doesn't know joins its host's most depleted node."""
        if (number := self.known.get(address)) is not None:
            return number
        host, sizes = get_address_host(address), self.planned.sizes
        vacancies = {
            n: sum(sizes[n : n + 1]) - sum(member in alive for member in node)
            for n, node in enumerate(self.nodes)
            if host in map(get_address_host, node)
        }
        if vacancies:
            self.nodes[max(vacancies, key=vacancies.__getitem__)].append(address)
        else:
            self.nodes.append([address])
        return self.known.setdefault(address, len(self.known))

    def numbered(self) -> tuple[dict[str, int], Network]:
        """Numbers that go node by node, as a report's do, and the network that they fit."""
        network, sizes = self.planned, tuple(map(len, self.nodes))
        if sizes != network.sizes:
            network = Network(sizes, network.between, network.within, network.speeds)
        return {w: n for n, w in enumerate(itertools.chain(*self.nodes))}, network
