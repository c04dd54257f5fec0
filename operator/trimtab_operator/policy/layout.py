"""Who should train in a tensor-parallel job, in which replica, and who must hand shards over.

Batch shares follow speed, so throughput is taken to grow with the workers that train. A spare, a
narrower replica and a dropped one are then all outcomes of one search for the most workers.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from trimtab_operator.policy import group
from trimtab_operator.policy.cutting import Cutter, Score, Widths, add
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.group import Replica, Seat
from trimtab_operator.policy.lineup import Able, Lineup


def choose(draft: Draft, able: Able) -> Lineup:
    layout = _Layout(draft, able)
    lasting = [pod for pod in able if not draft.snapshot.pods[pod].ending]
    replicas = layout.replicas(lasting)
    if not replicas and len(lasting) < len(able):  # train on through the grace period
        replicas = layout.replicas(able)
    if not replicas:
        everyone = _seats(able, able)
        members = _seats(able, (pod for pod in draft.members if pod in able))
        return Lineup(layout.holders() or members or everyone, paused=True)
    training = [seat for replica in replicas for seat in replica]
    donors = layout.donors(set(training))
    taken = {*training, *donors}
    pods = dict.fromkeys(pod for pod, _ in training + donors)
    seats = [seat for seat in _seats(able, pods) if seat in taken]
    return Lineup(seats, widths=[len(each) for each in replicas], donors=frozenset(donors))


def widths(draft: Draft, able: Able) -> Widths:
    spec = draft.spec.tensor_parallel
    assert spec
    fits = (worker.narrowest for workers in able.values() for worker in workers.values())
    return Widths(max(spec.min_size or spec.size, max(fits, default=1)), spec.size)


def domains(draft: Draft, pods: Iterable[str]) -> list[list[str]]:
    """The sets of pods that a replica may span. A pod whose node has no label is alone."""
    label = draft.spec.tensor_parallel.domain_label if draft.spec.tensor_parallel else None
    found = defaultdict(list)
    for pod in pods:
        value = draft.node(pod).labels.get(label or "")
        found[value, None if value else pod].append(pod)
    return list(found.values())


def _seats(able: Able, pods: Iterable[str]) -> list[Seat]:
    return [(pod, local) for pod in pods for local in able[pod]]


class _Layout:
    def __init__(self, draft: Draft, able: Able) -> None:
        self._draft, self._able, self._old = draft, able, group.replicas(draft)
        self._widths = widths(draft, able)
        self._spans = bool(draft.spec.tensor_parallel and draft.spec.tensor_parallel.domain_label)
        self._cutter = Cutter(self._widths, self._old, pack=self._spans)
        self._training = {pod for replica in self._old for pod, _ in replica}
        self._groups = {(p, local): w.group for p in able for local, w in able[p].items()}

    def replicas(self, candidates: Collection[str]) -> list[Replica]:
        """None at all, if they would be on fewer than `minNodes` pods."""
        cuts = [(pods, self._cut(pods)) for pods in self._select(candidates)]
        if sum(len(pods) for pods, replicas in cuts if replicas) < self._draft.spec.fewest_nodes:
            return []
        return [replica for _, replicas in cuts for replica in replicas]

    def holders(self) -> list[Seat]:
        """Also those just left out, while the group that they left may be the newest to work."""
        seated = (self._groups.get(seat, 0) for seat in group.seats(self._draft))
        oldest = min(filter(None, seated), default=1)
        return [seat for seat, newest in self._groups.items() if newest >= oldest]

    def donors(self, training: set[Seat]) -> list[Seat]:
        """None are needed if some replica is known to have the state, and trains on whole."""
        number = self._draft.status.plan.number
        for replica in self._old:
            if all(seat in training and self._groups[seat] == number for seat in replica):
                return []
        return [seat for seat in self.holders() if seat not in training]

    def _select(self, candidates: Collection[str]) -> list[list[str]]:
        """The best `nodes` pods, by domain: a knapsack over how many each domain leaves out."""
        excess = max(len(candidates) - self._draft.spec.nodes, 0)
        found = domains(self._draft, candidates)
        best: dict[int, tuple[Score, tuple[str, ...]]] = {0: ((0, 0, 0), ())}
        for pods in found:
            ranked = sorted(pods, key=lambda pod: self._merit([pod]), reverse=True)
            earlier, best = best, {}
            for kept in range(len(pods), max(len(pods) - excess, 0) - 1, -1):
                workers, *rest = self._merit(ranked[:kept])
                for score, left in earlier.values():
                    option = add(score, (self._widths.usable(workers), *rest))
                    out = (*left, *ranked[kept:])
                    if len(out) <= excess and (len(out) not in best or option > best[len(out)][0]):
                        best[len(out)] = option, out
        left_out = set(best[excess][1])
        return [[pod for pod in pods if pod not in left_out] for pods in found]

    def _merit(self, pods: list[str]) -> Score:
        return (
            sum(len(self._able[pod]) for pod in pods),
            sum(not self._draft.departs(pod) for pod in pods),
            sum(pod in self._training for pod in pods),
        )

    def _cut(self, pods: list[str]) -> list[Replica]:
        rows = (_seats(self._able, order) for order in self._orders(pods))
        return max(map(self._cutter.cut, rows), key=lambda cut: cut[0])[1]

    def _orders(self, pods: list[str]) -> list[list[str]]:
        """Replicas are cut from consecutive seats, so the order of pods decides who can share one.

        Newcomers take the places of lost pods. Or, to pack the damage, it all moves to the end.
        """
        if len(pods) < 2:
            return [pods]
        chosen = set(pods)
        old = [each for each in self._old if any(pod in chosen for pod, _ in each)]
        places = dict.fromkeys(pod for replica in old for pod, _ in replica)
        newcomers = (pod for pod in pods if pod not in places)
        filled = [pod if pod in chosen else next(newcomers, None) for pod in places]
        order = [*filter(None, filled), *newcomers]
        intact = {pod for each in old if self._is_intact(each, chosen) for pod, _ in each}
        packed = sorted(
            order, key=lambda pod: (0,) if pod in intact else (1, -len(self._able[pod]))
        )
        return [order] if packed == order else [order, packed]

    def _is_intact(self, replica: Replica, pods: set[str]) -> bool:
        present = all(seat in self._groups and seat[0] in pods for seat in replica)
        return present and len(replica) == self._widths.full
