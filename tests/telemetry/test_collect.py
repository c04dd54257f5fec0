"""Every query, on a real Prometheus. The series are simulated: one node for each story."""

import json

import pytest

from tests.local.runs import until
from tests.policy.health.from_prometheus.fleets import is_over
from tests.telemetry import servers
from tests.telemetry.servers import line
from trimtab_operator.telemetry.collect import read
from trimtab_operator.telemetry.labels import NodeIdentity
from trimtab_operator.telemetry.prometheus import PrometheusError, PrometheusSettings, connect
from trimtab_operator.telemetry.xid import STEP

pytestmark = pytest.mark.slow

NOW = 1_750_000_000
START = -1800
TEMP = "DCGM_FI_DEV_GPU_TEMP"
UTIL = "DCGM_FI_DEV_GPU_UTIL"
ECC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
XID = "DCGM_FI_DEV_XID_ERRORS"
COUNT = "DCGM_EXP_XID_ERRORS_COUNT"


def span(metric, value, start=START, end=1, **labels):
    """Scraped every 10 s from `start` until before `end`, in seconds from NOW."""
    return metric, value, range(start, end, 10), labels


def gauge(*changes, **labels):
    """The XID gauge, from (time, value) pairs."""
    ends = [start for start, _ in changes[1:]] + [1]
    return [span(XID, v, t, end, **labels) for (t, v), end in zip(changes, ends, strict=True)]


def amd(metric, value):
    return span(metric, value, Hostname="", UUID="", hostname="NODE", gpu_id="3")


ALIVE = span(TEMP, 45)
CHURN = [("a", START, -400), ("b", -400, 1)]

# Node -> its series, and the keys of the faults that they amount to.
STORIES = {
    "healthy": ([ALIVE, span(ECC, 0), span(XID, 0), span(COUNT, 0)], []),
    "ecc": ([span(ECC, 2)], ["G/ecc=2"]),
    "ecc-reset": ([span(ECC, 2, end=-60), span(ECC, 0, -60)], []),
    "ecc-aggregate": ([ALIVE, span("DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", 7)], []),
    "ecc-corrected": ([ALIVE, span("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", 7)], []),
    "ecc-blank-32": ([span(ECC, 2147483632)], []),
    "ecc-blank-64": ([span(ECC, 9223372036854775794)], []),
    "ecc-blank-float": ([span(ECC, 140737488355328.0)], []),
    "ecc-nan": ([span(ECC, "NaN")], []),
    "ecc-beside-a-blank": ([span(ECC, 1), span(ECC, 2147483632, GPU_I_ID="1")], ["G/ecc=1"]),
    "ecc-without-temperature": (
        [span(TEMP, 45, UUID="H"), span(TEMP, 45, end=-400), span(ECC, 1)],
        ["G/ecc=1"],
    ),
    "ecc-mig": ([span(ECC, 1, GPU_I_ID="1"), span(ECC, 1, GPU_I_ID="2")], ["G/ecc=1"]),
    "amd": ([amd("gpu_ecc_uncorrect_total", 1)], ["GPU 3/ecc=1"]),
    "amd-prefixed": ([amd("amd_gpu_ecc_uncorrect_total", 4)], ["GPU 3/ecc=4"]),
    "amd-healthy": ([amd("amd_gpu_health", 1), amd("amd_gpu_ecc_correct_total", 9)], []),
    "xid-after-zero": (gauge((START, 0), (-60, 79)), ["G/xid=79"]),
    "xid-after-nothing": ([ALIVE, span(XID, 48, -60, err_code="48")], ["G/xid=48"]),
    "xid-beside-activity": ([span(UTIL, 99), span(XID, 48, -60)], ["G/xid=48"]),
    "vanished-without-temperature": (
        [span(UTIL, 99, UUID="H"), span(UTIL, 99, end=-400)],
        ["G/missing=1"],
    ),
    "only-its-temperature-vanished": (
        [span(TEMP, 45, UUID="H"), span(TEMP, 45, end=-400), span(UTIL, 99)],
        [],
    ),
    "xid-after-blank": (gauge((START, 2147483634), (-60, 79)), ["G/xid=79"]),
    "xid-new-names": (
        [span(f"{TEMP}_CELSIUS", 45), span("DCGM_FI_DEV_XID_ERROR", 95, -60)],
        ["G/xid=95"],
    ),
    "xid-both-names": (
        [ALIVE, span(XID, 95, -60), span("DCGM_FI_DEV_XID_ERROR", 95, -60)],
        ["G/xid=95"],
    ),
    "xid-young-exporter": ([span(TEMP, 45, -33), span(XID, 79, -3)], ["G/xid=79"]),
    "xid-late-in-window": ([ALIVE, span(XID, 79, -880)], ["G/xid=79"]),
    "xid-then-cleanup": (gauge((START, 0), (-90, 48), (-60, 45)), ["G/xid=48"]),
    "xid-after-reset": (gauge((START, 79), (-300, 0), (-60, 79)), ["G/xid=79"]),
    "xid-then-gpu-vanishes": (
        [span(TEMP, 45, UUID="H"), span(TEMP, 45, end=-60), span(XID, 79, -90, -60)],
        ["G/xid=79"],
    ),
    "xid-counted": ([span(COUNT, 0, end=-60), span(COUNT, 1, -60, xid="119")], ["G/xid=119"]),
    "xid-counted-earlier": ([ALIVE, span(COUNT, 1, -700, -400, xid="119")], ["G/xid=119"]),
    "xid-counted-again": ([ALIVE, span(XID, 74), span(COUNT, 1, -60, xid="74")], ["G/xid=74"]),
    "xid-counted-none": ([ALIVE, span(COUNT, 0, -60, xid="79")], []),
    "xid-counted-blank": ([ALIVE, span(COUNT, 2147483632, -60, xid="79")], []),
    "xid-harmless": (gauge((START, 0), (-90, 13), (-70, 31), (-50, 63), (-30, 109), (-10, 45)), []),
    "xid-old": ([ALIVE, span(XID, 79, -920)], []),
    "xid-in-outage": (gauge((START, 0), (-1300, 79)), []),
    "xid-in-outage-then-reset": (gauge((START, 0), (-1300, 48), (-1000, 0)), []),
    "xid-in-outage-with-another": (gauge((START, 0), (-1300, 74)), []),
    "xid-in-outage-with-one-more": (gauge((START, 0), (-1200, 74)), []),
    "xid-old-then-harmless": (gauge((START, 79), (-60, 13)), []),
    "xid-old-then-reset": (gauge((START, 79), (-60, 0)), []),
    "xid-reset-then-harmless": (gauge((START, 0), (-300, 79), (-200, 0), (-60, 13)), []),
    "xid-from-first-scrape": ([span(TEMP, 45, -60), span(XID, 79, -60)], []),
    "xid-old-with-outage": (
        [span(m, v, *t) for m, v in [(TEMP, 45), (XID, 79)] for t in [(START, -500), (-100, 1)]],
        [],
    ),
    "xid-old-with-blanks": (
        gauge((START, 79), (-300, "NaN"), (-200, 79), (-100, 2147483632), (-50, 79)),
        [],
    ),
    "xid-old-with-churn": (
        [span(m, v, *t, exported_pod=p) for m, v in [(TEMP, 45), (XID, 79)] for p, *t in CHURN],
        [],
    ),
    "xid-new-with-churn": (
        [
            *(span(TEMP, 45, *t, exported_pod=p) for p, *t in CHURN),
            span(XID, 79, -450, -400, exported_pod="a"),
            span(XID, 79, -400, exported_pod="b"),
        ],
        ["G/xid=79"],
    ),
    "xid-before-reboot": (
        [*gauge((START, 0), instance="new:1"), span(TEMP, 45, end=-200), span(XID, 79, -300, -200)],
        [],
    ),
    "by-node-label": ([span(ECC, 1, Hostname="exporter-x7", node="NODE")], ["G/ecc=1"]),
    "by-address": ([span(ECC, 1, Hostname="", instance="192.0.2.1:9400")], ["G/ecc=1"]),
    "by-ipv6": ([span(ECC, 1, Hostname="", instance="[2001:db8::1]:9400")], ["G/ecc=1"]),
    "framed": (
        [ALIVE, span(ECC, 1, namespace="tenant"), span(XID, 79, -60, namespace="tenant")],
        [],
    ),
    # With no `instance`, this must hide a GPU of its own node alone, and not one that has vanished.
    "taken-into-use": (
        [
            span(UTIL, 99, UUID="H"),
            span(UTIL, 99, end=-400),
            span(UTIL, 99, -400, namespace="tenant"),
        ],
        [],
    ),
}
UNKNOWN = {
    "silent": [span(ECC, 1, end=-120), span(TEMP, 45, end=-120), span(XID, 79, -200, -120)],
    "stranger": [span(ECC, 1, Hostname="not-a-node")],
    "twin": [span(ECC, 1, Hostname="", instance="192.0.2.2:9400")],
}
ADDRESSES = {name: [] for name in [*STORIES, *UNKNOWN]} | {
    "by-address": ["192.0.2.1"],
    "by-ipv6": ["2001:db8::1"],
    "twin": ["192.0.2.2"],
    "other-twin": ["192.0.2.2"],
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    samples = []
    for node, spans in ({name: story[0] for name, story in STORIES.items()} | UNKNOWN).items():
        for metric, value, times, own in spans:
            labels = {"Hostname": node, "UUID": "G", "namespace": "gpu-operator"} | own
            labels = {key: text.replace("NODE", node) for key, text in labels.items() if text}
            samples += [(NOW + time, line(metric, value, **labels)) for time in times]
    history = [f"{text} {time}" for time, text in sorted(samples)]
    # Backfilled series get no staleness markers, so a short look-back stands in for them.
    flags = ["--query.lookback-delta=12s"]
    with servers.prometheus(tmp_path_factory.mktemp("prometheus"), history, flags=flags) as url:
        yield url


def read_now(url, addresses=ADDRESSES, exporters=None):
    exporters = exporters or {"namespace": "gpu-operator|kube-amd-gpu"}
    nodes = {name: NodeIdentity(tuple(own)) for name, own in addresses.items()}
    return read(PrometheusSettings(url=url, exporters=exporters), nodes, at=NOW)


@pytest.fixture(scope="module")
def readings(url):
    return read_now(url)


@pytest.mark.parametrize("node", STORIES)
def test_story(readings, node):
    assert [fault.key for fault in readings[node].faults] == STORIES[node][1]


def test_an_xid_shows_as_soon_as_it_is_scraped(url):
    reading = read(PrometheusSettings(url=url), {"xid-young-exporter": NodeIdentity()}, at=NOW - 2)
    assert [fault.key for fault in reading["xid-young-exporter"].faults] == ["G/xid=79"]


def test_only_existing_nodes_that_report_now_have_a_reading(readings):
    assert readings.keys() == STORIES.keys()


def test_evidence_names_the_gpu_and_only_an_xid_can_be_shared(readings):
    (ecc,), (xid,) = readings["ecc"].faults, readings["xid-after-zero"].faults
    assert (ecc.evidence, ecc.symptom) == ("G has 2 uncorrectable ECC errors.", None)
    assert (xid.evidence, xid.symptom) == ("G reported fatal XID 79.", "XID 79")


@pytest.mark.parametrize(
    ("node", "key", "over"),
    [
        ("ecc-reset", "G/ecc=2", True),
        ("ecc", "G/ecc=2", False),
        ("ecc-nan", "G/ecc=2", False),
        ("ecc-blank-64", "G/ecc=2", False),
        ("ecc-aggregate", "G/ecc=2", False),
        ("xid-old-then-reset", "G/xid=79", True),
        ("xid-old", "G/xid=79", False),
        ("healthy", "another/xid=79", False),
    ],
)
def test_an_event_is_over_only_once_its_gpu_shows_so(readings, node, key, over):
    assert is_over(readings[node], key) is over


@pytest.mark.parametrize("regex", ['x"} or {namespace=~".+', "x\\\\", "x\n", "é😀", "gpu"])
def test_a_selector_stays_text_and_matches_whole_values(url, regex):
    assert read_now(url, exporters={"namespace": regex}) == {}


def test_a_selector_keeps_its_regex_escapes(url):
    assert "ecc" in read_now(url, exporters={"namespace": r"gpu\-\w+"})


def test_a_malformed_selector_is_named(url):
    with pytest.raises(PrometheusError, match=r"prometheus\.exporters"):
        read_now(url, exporters={"namespace": "("})


@pytest.mark.parametrize(
    ("unwatched", "faulty"), [(600, []), (1000, ["xid-in-outage"]), (1e9, ["xid-in-outage"])]
)
def test_an_xid_from_an_outage_counts_if_it_still_shows_and_came_alone(url, unwatched, faulty):
    nodes = {name: NodeIdentity() for name in STORIES if "outage" in name}
    found = read(PrometheusSettings(url=url), nodes, NOW, unwatched=unwatched)
    assert [name for name, reading in found.items() if reading.faults] == faulty


def test_a_live_exporter_that_has_just_started(tmp_path):
    page = [line(TEMP, 45, Hostname="n", UUID="G")]
    with servers.serve(lambda _: (200, "\n".join(page) + "\n")) as exporter:
        job = {"job_name": "gpu", "static_configs": [{"targets": [exporter]}]}
        config = json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        with servers.prometheus(tmp_path, config=config) as url:
            settings = PrometheusSettings(url=url)
            with connect(settings) as prometheus:
                until(lambda: prometheus.query(f"{TEMP}[1m:{STEP}]"), "a scrape")
            page.append(line(XID, 79, Hostname="n", UUID="G", err_code="79"))
            (fault,) = until(lambda: read(settings, {"n": NodeIdentity()})["n"].faults, "the fault")
            page.pop()
            until(lambda: is_over(read(settings, {"n": NodeIdentity()})["n"], fault.key), "its end")
