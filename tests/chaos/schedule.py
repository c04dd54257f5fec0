"""Draw a job and its faults from a seed. The draw repeats exactly; the timing does not."""

import dataclasses
import itertools
import math
import random

STEPS_PER_ROUND = 12
FOREVER = math.inf
LEVELS = "elastic", "tensor-parallel", "managed", "script", "sharded"

# When a fault strikes: at a point in a worker's code, or at one of these.
ANY_TIME, WITH_THE_LAST, NEW_PLAN = "any time", "with the last", "new plan"
SAVING = "save", "seal"
ENDING = "result"
_STEP = "forward", "backward", "update"
_TRAINING = {
    "elastic": (*_STEP, "reduce", "vote", "tally"),
    "tensor-parallel": (*_STEP, "reduce", "vote", "tally"),
    "managed": (*_STEP, "mirror"),
    "sharded": (*_STEP, "mirror"),
    "script": _STEP,
}
_RECOVERY = {
    "elastic": ("form", "mesh", "receive", "donate", "start"),
    "tensor-parallel": ("form", "mesh", "receive", "donate", "start", "trade", "grow"),
    "managed": ("start", "load", "fetch"),
    "sharded": ("start", "load", "fetch"),
    "script": ("start", "load"),
}
RECOVERING = {NEW_PLAN, *itertools.chain(*_RECOVERY.values())}


@dataclasses.dataclass(frozen=True)
class Kind:
    action: str
    target: str
    weight: int
    seconds: tuple[float, ...] = (0,)  # how long it may last, if it is one that is undone

    def __str__(self):
        return f"{self.action} {self.target}"


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: Kind
    when: str = ANY_TIME
    seconds: float = 0
    delay: float = 0
    pick: int = 0  # which of the candidates, unless it is the worker at that point, or its pod
    near: bool = True

    def __str__(self):
        length = {0: "", FOREVER: " for good"}.get(self.seconds, f" for {self.seconds:g} s")
        return f"{self.kind}{length}, at: {self.when}"


@dataclasses.dataclass(frozen=True)
class Trial:
    """One job. A round's faults overlap, and the job must recover from them before the next."""

    level: str
    spec: dict
    rounds: list[list[Fault]]
    last_fault: Fault | None = None  # as the result is written
    wrapped: bool = False  # in a shell that calls torchrun
    loader_workers: int = 0

    @property
    def steps(self):
        return STEPS_PER_ROUND * (len(self.rounds) + 1)

    @property
    def size(self):
        return self.spec["nodes"] * self.spec["processesPerNode"]

    @property
    def command(self):
        loop = "elastic" if self.level == "tensor-parallel" else self.level
        module = ["tests.chaos.train_sharded"] if loop == "sharded" else ["tests.chaos.train", loop]
        script = ["-m", *module, str(self.steps), str(self.loader_workers)]
        if not self.wrapped:
            return ["python", *script]
        processes = self.spec["processesPerNode"]
        return ["sh", "-c", f"torchrun --nproc-per-node {processes} {' '.join(script)}"]

    def __str__(self):
        extras = ["wrapped"] * self.wrapped + ["loader workers"] * bool(self.loader_workers)
        return ", ".join([self.level, *(f"{k}: {v}" for k, v in self.spec.items()), *extras])


def draw(seed, number, kinds, rounds):
    """The seed's job of that number. Each has a generator of its own, so it can be run alone."""
    dice, level = random.Random(f"{seed}/{number}"), LEVELS[number % len(LEVELS)]
    deck = _deck(dice, kinds)
    spec = _spec(dice, level)
    faults = [_round(dice, level, spec, deck) for _ in range(rounds)]
    last = _fault(dice, next(deck), ENDING)
    if last.kind.target == "pod":  # its peers have ended, so it would be given five minutes
        last = dataclasses.replace(last, seconds=min(last.seconds, 15))
    loader_workers = int(level != "script" and dice.random() < 0.3)
    return Trial(level, spec, faults, last, dice.random() < 0.25, loader_workers)


def _deck(dice, kinds):
    """Shuffled and dealt, so that a short soak meets the rare kinds too."""
    cards = [kind for kind in kinds for _ in range(kind.weight)]
    while True:
        yield from dice.sample(cards, len(cards))


def _spec(dice, level):
    other = {"elastic": (3, 1), "sharded": (4, 1)}.get(level, (2, 1))
    nodes, processes = dice.choice([(2, 2), other])
    spec = {"nodes": nodes, "processesPerNode": processes, "spares": int(dice.random() < 0.25)}
    if level == "tensor-parallel":
        width = dice.choice([2, 2, 3])
        spec |= {"processesPerNode": width, "tensorParallel": {"size": width, "minSize": width - 1}}
    if level != "script" and dice.random() < 0.7:
        spec["minNodes"] = nodes // 2 if level == "sharded" else nodes - 1  # 3 pods fit no mesh
    return spec


def _round(dice, level, spec, deck):
    first = dice.choice([(ANY_TIME,), SAVING, _TRAINING[level]])
    moments = [dice.choice(first)]
    for _ in range(dice.choice([0, 1, 1, 2])):
        moments.append(dice.choice(dice.choice([(WITH_THE_LAST, NEW_PLAN), _RECOVERY[level]])))
    faults = [_fault(dice, next(deck), when) for when in moments]
    # Silence needs a witness: a pod that may be training on its own is rightly left to it.
    gone = [each for each in faults if each.kind.target == "pod" and each.seconds == FOREVER]
    unwitnessed = gone if spec.get("minNodes") == 1 else gone[1:]
    return [dataclasses.replace(f, seconds=30) if f in unwitnessed else f for f in faults]


def _fault(dice, kind, when):
    delay = dice.random() * {ANY_TIME: 1.0, NEW_PLAN: 0.5}.get(when, 0)
    seconds = dice.choice(kind.seconds)
    return Fault(kind, when, seconds, delay, dice.randrange(720), dice.random() < 0.7)
