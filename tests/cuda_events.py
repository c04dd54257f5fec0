"""CUDA's events, simulated for a worker with a host's clock `now` and a device's `device_now`."""

from contextlib import nullcontext

import torch

LAG = 1.2  # until the device has passed an event


def simulate_events(monkeypatch, get_worker):
    """Returns the list of those that are made."""
    events = []

    class Event:
        def __init__(self, enable_timing):
            events.append(self)

        def record(self, stream):
            self.time, self.passes = get_worker().device_now, get_worker().now + LAG

        def query(self):
            return get_worker().now >= self.passes

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return 1000 * (later.time - self.time)

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "simulated")
    return events
