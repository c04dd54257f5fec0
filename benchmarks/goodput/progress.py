"""What a run's journal says of the time and the steps that it lost."""

from collections import Counter
from collections.abc import Iterable

from benchmarks.journal import Event


class Progress:
    """A step counts when a rank first commits it: to take it again gains nothing.

    All time beyond the paced steps is lost, whether to a fault, a save or a system's own work.
    """

    def __init__(self, events: Iterable[Event], step_seconds: float) -> None:
        self._events = sorted(events, key=lambda event: event["time"])
        self._commits = [each for each in self._events if each["event"] == "commit"]
        self._reached = {each["steps"]: each["time"] for each in reversed(self._commits)}
        self._step_seconds = step_seconds

    def seconds(self, first: int, last: int) -> float:
        """From when the job had taken `first` steps until it had taken `last`."""
        return self._reached[last] - self._reached[first]

    def lost(self, first: int, last: int) -> float:
        return self.seconds(first, last) - (last - first) * self._step_seconds

    def repeated(self, first: int, last: int) -> int:
        """The steps that a rank committed in that time, though it had committed them before."""
        seen, again = set(), Counter[int]()
        for each in self._commits:
            commit = each["rank"], each["steps"]
            if commit in seen and self._reached[first] < each["time"] <= self._reached[last]:
                again[each["rank"]] += 1
            seen.add(commit)
        return max(again.values(), default=0)

    def starts(self, first: int, last: int) -> list[Event]:
        """The first steps that new processes began in that time."""
        return [
            each
            for each in self._events
            if each["event"] == "ready"
            and self._reached[first] < each["time"] <= self._reached[last]
        ]
