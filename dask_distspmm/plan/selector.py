"""The adaptive selector: price each way to run a product, and take the cheapest.

The ways are the combinations of whatever the user left on ``"auto"``: where B's tiles
live, one stage or two, rows or partial sums too, and in how many steps.
Within each, `flow` chooses coarse or fine for every tile and tier, and `costs` predicts
the time. A product that moves a kilobyte gets whole tiles in one step,
since any saving is less than a message; one that moves a gigabyte over a slow link gets
everything that shortens or hides the transfer.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.plan import memory
from dask_distspmm.plan.accounts import (
    left_to_dask,
    plan_of,
    summing_traffic,
    usage_of,
)
from dask_distspmm.plan.costs import Costs, link_seconds, traffic
from dask_distspmm.plan.demand import Demand, demand_of
from dask_distspmm.plan.flow import Flow, Method, flow_of
from dask_distspmm.plan.hsdma import hsdma
from dask_distspmm.plan.pipeline import packed_pipeline, pipeline_of
from dask_distspmm.plan.placement import place_blocks, place_tiles
from dask_distspmm.plan.plan import Choice, Plan
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.program import bytes_sent, rows_sent
from dask_distspmm.plan.reasons import explain, explain_memory
from dask_distspmm.plan.schedule import (
    Batch,
    Round,
    Schedule,
    batch_of,
    batches_by_round,
    shares_of,
)

#: A dense operand this small is cheaper to send once than to pack for every round.
SMALL_B_BYTES = 32 << 20
#: The numbers of steps that are priced: one, or a local step and a power of two more.
_STEPS = (1, 2, 3, 5, 9, 17)
#: Others use the slow link too. So to send much over it in one stage has to win by this
#: factor, which is more than the error of a prediction.
_ONE_STAGE_HANDICAP = 1.1


@dataclass(frozen=True)
class Wishes:
    """The options that the selector obeys."""

    placement: str = "auto"
    granularity: str = "auto"
    stages: int | str = "auto"
    move: str = "auto"
    wire: str = "exact"
    steps: int | str = "auto"


class _Way(NamedTuple):
    seconds: float
    placement: str
    flow: Flow
    steps: int
    handicap: float

    def values(self) -> dict[str, Any]:
        flow = self.flow
        whole = flow.direct_whole.sum() + flow.crossing_whole.sum()
        sent = flow.direct.sum() + flow.crossing.sum()
        granularity = "coarse" if whole == sent else "mixed" if whole else "fine"
        return {
            "placement": self.placement,
            "granularity": granularity,
            "stages": flow.method.stages,
            "move": flow.method.move,
            "steps": self.steps,
        }


def select(problem: Problem, wishes: Wishes) -> tuple[Schedule, Plan]:
    """Choose how to run a product. The graph's builder fills in the plan's ``n_tasks``."""
    memory.check_chunks(problem)
    workers, homes = problem.network.workers, problem.block_homes
    if not problem.sizes_known or math.isnan(problem.b_bytes):
        return left_to_dask(problem, homes, "B's chunk sizes are unknown.")
    if memory.b_fits(problem) and not problem.reaches:
        few = max(memory.LAZY_BLOCKS, problem.threads_per_worker) * workers
        streams = not problem.a_is_held and len(problem.blocks) > few
        free = wishes == Wishes()
        if workers == 1:
            return left_to_dask(problem, homes, "All threads share one memory.")
        if free and len(problem.blocks) < min(workers, problem.panels):
            why = "A has too few blocks to share out, so Dask takes them to B's panels."
            return left_to_dask(problem, None, why)
        if free and _should_copy_a(problem):
            why = "A is smaller than a panel of B, so Dask takes it to B's panels."
            return left_to_dask(problem, None, why)
        if free and streams and problem.b_bytes <= SMALL_B_BYTES and not problem.summed:
            why = "B is small enough to send once, rather than packed for every round."
            return left_to_dask(problem, homes, why)
    return next(
        decision
        for rounds, budget in _candidate_rounds(problem)
        if (decision := _Selector(problem, wishes, rounds, budget).decide())
    )


def select_fixed(
    problem: Problem, wishes: Wishes, shares: Mapping[int, Sequence[Index]]
) -> tuple[Schedule, Plan]:
    """`select` for a loop: one round, with the blocks in ``shares`` and no tile moved.

    The caller must check that this fits in memory.
    """
    unlimited = replace(problem, memory=math.inf, most_memory=math.inf)
    batches = tuple(batch_of(shares[worker], worker) for worker in sorted(shares))
    selector = _Selector(unlimited, replace(wishes, placement="keep"), [batches], None)
    selector.tight = memory.lacks_room_for_cover(problem)
    found = selector.decide()
    assert found
    schedule, plan = found
    stays = Choice("keep", "Each worker keeps the rows that it has.")
    return schedule, replace(plan, choices={**plan.choices, "placement": stays})


def _candidate_rounds(
    problem: Problem,
) -> Iterator[tuple[list[tuple[Batch, ...]], memory.Budget | None]]:
    """Yield candidate rounds with their budgets, in order of decreasing memory."""
    shares = shares_of(place_blocks(problem))
    # Pinned tasks aren't queued, so every panel of a lazy B may be made at once.
    piles_up = problem.panels > 1 and not problem.b_is_held
    if (
        not problem.reaches
        and not (piles_up and not memory.all_of_b_fits(problem))
        and all(memory.fits_one_batch(problem, blocks) for blocks in shares.values())
    ):
        yield [tuple(batch_of(blocks, w) for w, blocks in shares.items())], None
    for paced in (False, True):
        budget = memory.budget_of(problem, paced)
        yield batches_by_round(problem, budget), budget


def _should_copy_a(problem: Problem) -> bool:
    """Whether it is cheaper to copy A to each worker, which then has whole panels of B."""
    if len(problem.tile_lengths) > 1 or problem.panels < problem.network.workers:
        return False
    if not (problem.footprints or problem.row_prints):
        return False
    a_bytes = sum(map(problem.nnz, problem.blocks)) * (4 + problem.c_itemsize)
    return a_bytes < problem.b_bytes / problem.panels


class _Selector:
    """Prices every way to run some given rounds, and schedules the cheapest."""

    def __init__(
        self,
        problem: Problem,
        wishes: Wishes,
        rounds: list[tuple[Batch, ...]],
        budget: memory.Budget | None,
    ) -> None:
        self.problem, self.network = problem, problem.network
        self.rounds, self.budget, self.asked = rounds, budget, wishes
        #: A paced batch fetches its own rows whenever it runs, so it can't use relays.
        self.paced = budget is not None and budget.paced
        only = {"granularity": "fine", "stages": 1, "move": "rows", "steps": 1}
        self.wishes = replace(wishes, **only) if self.paced else wishes  # type: ignore[arg-type]
        batches = list(itertools.chain(*rounds))
        self.total = self._demand(batches)
        self.first = self._demand(rounds[0]) if len(rounds) > 1 else self.total
        #: ``tight`` rules out partial sums, since moving nonzeros copies them.
        b_fits = memory.b_fits(problem, self.network.workers)
        self.tight = not b_fits or memory.lacks_room_for_cover(problem)

        # ``found`` is where each panel's tiles are, or will be made if left alone.
        # ``settled`` is whether another owner would mean moving the tile.
        blocks = {
            index: batch.worker or 0 for batch in batches for index in batch.blocks
        }
        diagonal = place_tiles(problem, blocks, in_turn=len(rounds) > 1)
        self.found = np.tile(diagonal, (problem.panels, 1))
        self.settled = np.full(self.found.shape, problem.b_follows_workers)
        for index, worker in problem.tile_homes.items():
            self.found[index], self.settled[index] = worker, True

    def decide(self) -> tuple[Schedule, Plan] | None:
        """Schedule the cheapest way; None if a round's rows of B don't fit in memory."""
        problem, placements = self.problem, dict(self._placements())
        ways = sorted(
            self._ways(placements), key=lambda way: way.seconds * way.handicap
        )
        best = ways[0]
        method, owners = best.flow.method, placements[best.placement]
        numbers: dict[tuple[int, ...], int] = {}
        which = [numbers.setdefault(tuple(p), len(numbers)) for p in owners.tolist()]

        sent, rounds, load = self._relocation(owners), [], 0.0
        known: dict[Any, tuple[Round, np.ndarray]] = {}
        for turn, batches in enumerate(self.rounds):
            demand = self._demand(batches) if turn else self.first
            workers = [batch.worker for batch in batches if batch.worker is not None]
            alike = (tuple(workers), demand.reach.tobytes(), demand.by_worker.tobytes())
            if alike not in known:
                exchanges = []
                for placement in numbers:
                    flow = flow_of(problem, demand, np.array(placement), method)
                    if self.paced:
                        exchanges.append(packed_pipeline(problem, flow, workers))
                        continue
                    load = max(load, memory.loads(problem, flow).max())
                    if not self._fits(load):
                        return None
                    exchanges.append(pipeline_of(problem, flow, workers, best.steps))
                round = Round(batches, tuple(exchanges))
                known[alike] = round, self._sent(round, which, method.narrow)
            round, amounts = known[alike]
            rounds.append(
                round if round.batches is batches else Round(batches, round.exchanges)
            )
            sent += amounts
        how = (method.stages, method.narrow, self.budget)
        schedule = Schedule(tuple(rounds), tuple(numbers), tuple(which), *how)
        summed = summing_traffic(problem, schedule)
        seconds = best.seconds + max(link_seconds(problem, summed))
        exact = self.total.exact and not best.flow.couplings and not problem.summed
        priced = [(way.seconds, way.values()) for way in ways]
        choices = explain(problem, asdict(self.asked), priced)
        choices |= explain_memory(problem, schedule)
        plan = plan_of(
            problem, self.total, owners, sent + summed, seconds, choices, exact
        )
        usage = usage_of(problem, schedule, np.asarray(self.total.reach.any(0)), load)
        return schedule, replace(plan, relocation=self._relocation(owners), **usage)

    def _fits(self, load: float) -> bool:
        """Whether ``load`` bytes of B fit on a worker beside its blocks and sums."""
        problem, budget = self.problem, self.budget
        taken = max(memory.batch_bytes(problem, w.blocks) for w in self.rounds[0])
        held = max(memory.held_bytes(problem, w.blocks) for w in self.rounds[0])
        room = memory.usable(problem.memory)
        if budget:
            return load + min(taken + held, budget.batch) + budget.cache <= room
        at_once = min(problem.panels, problem.threads_per_worker)
        return (load + taken) * at_once + held <= room

    def _sent(self, round: Round, which: list[int], narrow: bool) -> np.ndarray:
        """A round's bytes by sender and receiver. ``which`` has each panel's placement."""
        problem, sent = self.problem, np.zeros((self.network.workers,) * 2)
        for n, programs in enumerate(round.programs):
            rows = rows_sent(programs, self.network.workers)
            sent += bytes_sent(problem, *rows, narrow) * which.count(n)
        return sent

    def _demand(self, batches: Sequence[Batch]) -> Demand:
        shares: dict[int, list[Index]] = {}
        for batch in batches:
            shares.setdefault(batch.worker or 0, []).extend(batch.blocks)
        return demand_of(self.problem, shares)

    def _placements(self) -> Iterator[tuple[str, np.ndarray]]:
        """The placements to price, each with its owners by panel and tile."""
        wish, informed = self.wishes.placement, self.total.probes is not None
        if self.problem.placed and wish != "keep":
            yield "hsdma", self.found
            return
        if wish != "hsdma" or not informed:
            yield "keep", self.found
        if wish != "keep" and informed:
            owners = hsdma(self.total.by_worker, self.total.by_node, self.network)
            yield "hsdma", np.tile(owners, (self.problem.panels, 1))

    def _relocation(self, owners: np.ndarray) -> np.ndarray:
        """Bytes, by sender and receiver, to bring the tiles that are used to ``owners``."""
        moving = self.settled & (self.found != owners) & self.total.reach.any(0)
        sizes = np.diff(self.problem.tile_bounds) * self.problem.row_bytes * moving
        sent = np.zeros((self.network.workers,) * 2)
        np.add.at(sent, (self.found, owners), sizes)
        return sent

    def _methods(self) -> Iterator[Method]:
        """The methods to price: those that the options allow, and that could win."""
        wishes, network = self.wishes, self.network
        # In a loop's shared buffer, relaying and packing a row cost nothing extra.
        cautious = self.problem.cautious or self.problem.is_loop
        relayable = 1 < network.nodes < network.workers
        stages = [1, 2][: 1 + relayable] if wishes.stages == "auto" else [wishes.stages]
        if wishes.stages == "auto" and relayable and (self.problem.summed or cautious):
            stages = [2]  # two stages never send more between nodes than one
        granularities = [wishes.granularity]
        if wishes.granularity == "auto" and self.problem.is_loop:
            granularities = ["fine"]
        if (
            wishes.granularity == "auto"
            and self.total.probes is not None
            and not cautious
        ):
            granularities += ["coarse"]
        moves = [(wishes.move, True)]
        if (wishes.granularity == "coarse" and wishes.move != "sums") or (
            wishes.move == "auto" and self.tight
        ):
            moves = [("rows", True)]
        elif wishes.move == "auto":
            moves = [("rows", True), ("both", True), ("both", False)]
            if self.problem.is_loop and self.problem.shares_memory:
                # Within a node, ranks read each other's rows for next to nothing.
                moves.remove(("both", True))
        for n, granularity, (move, within) in itertools.product(
            stages, granularities, moves
        ):
            if move == "rows" or (
                granularity == granularities[0] and (within or network.nodes > 1)
            ):
                yield Method(granularity, int(n), move, within, wishes.wire != "exact")

    def _ways(self, placements: dict[str, np.ndarray]) -> Iterator[_Way]:
        """Price each combination of placement, method and number of steps."""
        problem, speeds = self.problem, self.network.speeds
        jobs = sum(len(batch.jobs) for batch in self.rounds[0])
        repeats = len(self.rounds) * problem.panels
        # Estimating a cover takes time, so skip it if the transfer is quicker than its
        # tasks.
        least = 8 * self.network.workers * speeds.task * (not problem.is_loop)
        # A loop sends all rows at once. Its only choice is whether to multiply meanwhile.
        step_counts: Sequence[int] = _STEPS[:2] if problem.is_loop else _STEPS
        if speeds.are_gpus:  # there a loop always overlaps, and a lazy product can't
            step_counts = (2 if problem.is_loop else 1,)
        for name, owners in placements.items():
            if moving := sum(link_seconds(problem, self._relocation(owners))):
                moving += speeds.hop + owners.size * speeds.task  # each tile's own task
            ((commonest, _),) = Counter(map(tuple, owners.tolist())).most_common(1)
            transfer = math.inf
            for method in self._methods():
                if (
                    self.wishes.move == "auto"
                    and method.move != "rows"
                    and transfer < least
                ):
                    continue
                flow = flow_of(problem, self.first, np.array(commonest), method)
                costs = Costs(problem, flow, jobs)
                sent = traffic(problem, flow)
                if method.move == "rows":
                    transfer = sum(link_seconds(problem, sent)) * repeats
                much = sent[~self.network.same_node].sum() * repeats > SMALL_B_BYTES
                handicap = _ONE_STAGE_HANDICAP if much and method.stages == 1 else 1
                wish = self.wishes.steps
                for steps in step_counts if wish == "auto" else [int(wish)]:
                    seconds = costs.seconds(steps) * repeats
                    if not problem.is_loop:
                        seconds += costs.tasks() * speeds.task * repeats
                        seconds += moving + speeds.submit + costs.hops() * speeds.hop
                    yield _Way(seconds, name, flow, steps, handicap)
