"""Snapshots in memory, as a TrainingJob's spec asks for them."""

from enum import StrEnum


class SnapshotMode(StrEnum):
    AUTO = "Auto"
    EVERY_STEP = "EveryStep"
    OFF = "Off"
