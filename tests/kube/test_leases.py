"""A lease has lapsed once we ourselves have seen it stand still for long enough."""

import asyncio

from trimtab_operator.kube import leases as module
from trimtab_operator.kube.client import ApiError
from trimtab_operator.kube.leases import Leases


def test_only_a_lease_that_stands_still_lapses_whatever_its_date():
    leases = Leases(None)
    leases.note({"dead": "2099", "live": "1970"}, now=0)
    leases.note({"dead": "2099", "live": "1971"}, now=21)
    assert leases.lapsed == set(), "one missed renewal is not enough"
    leases.note({"dead": "2099", "live": "1971"}, now=30)
    assert leases.lapsed == {"dead"}
    leases.note({"dead": "2100", "live": "1972"}, now=33)
    assert leases.lapsed == set()


def test_time_in_which_nothing_was_read_does_not_count():
    leases = Leases(None)
    leases.note({"node": "a"}, now=0)
    leases.note({}, now=3)
    leases.note({"node": "a"}, now=60)
    assert leases.lapsed == set()


async def test_leases_are_read_only_when_wanted_and_an_outage_clears_them(monkeypatch):
    monkeypatch.setattr(module, "_POLL_SECONDS", 0)
    monkeypatch.setattr(module, "_LAPSE_SECONDS", 0)

    class Api:
        down = False

        async def request(self, method, path):
            if self.down:
                raise ApiError(0, "no answer")
            return {"items": [{"metadata": {"name": "node"}, "spec": {"renewTime": "a"}}]}

    async def lapsed():
        for _ in range(5):
            await asyncio.sleep(0)
        return leases.lapsed

    api, wanted = Api(), False
    leases = Leases(api)
    task = asyncio.create_task(leases.run(lambda: wanted))
    assert await lapsed() == set()
    wanted = True
    assert await lapsed() == {"node"}
    api.down = True
    assert await lapsed() == set()
    task.cancel()
