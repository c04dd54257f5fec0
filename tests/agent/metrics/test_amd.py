"""Over a fake that has the names, units and blanks of amdsmi 7.0.2."""

import functools
import sys
from types import SimpleNamespace

import pytest

from tests.power.fakes.amdsmi import AmdSmiException, AmdSmiLibraryException
from trimtab.agent.metrics import amd
from trimtab.agent.metrics.gpus import GpuReading
from trimtab.protocol.metrics import GpuMetrics

MODEL = "AMD Instinct MI300X"
_NOT_SUPPORTED = 2


def name_of(hip_id):
    return f"GPU-30303030-3030-3030-3030-30306162633{hip_id}"


def answers(hip_id):
    names = {
        "hip_id": hip_id,
        "hip_uuid": f"GPU-{0xABC0 + hip_id:016x}",
        "drm_render": 128 + hip_id,
    }
    return {
        "gpu_enumeration_info": names,
        "gpu_asic_info": {"market_name": MODEL},
        "gpu_compute_partition": "SPX",
        "gpu_activity": {"gfx_activity": 100, "umc_activity": 40},
        "clock_info": {"clk": 2100},
        "gpu_total_ecc_count": {"correctable_count": 9, "uncorrectable_count": 2},
        "violation_status": {"acc_counter": 1000, "acc_hbm_thrm": 50, "acc_vr_thrm": "N/A"},
    }


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """By HIP's index, which is not AMD SMI's. An answer of None is not supported."""
    gpus = [answers(hip_id) for hip_id in range(3)]

    def get(name, handle, *arguments):
        assert arguments == (("gfx",) if name == "clock_info" else ())
        if handle[name] is None:
            raise AmdSmiLibraryException(_NOT_SUPPORTED)
        return handle[name]

    smi = SimpleNamespace(
        AmdSmiException=AmdSmiException,
        AmdSmiLibraryException=AmdSmiLibraryException,
        AmdSmiClkType=SimpleNamespace(GFX="gfx"),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: gpus[::-1],
        **{f"amdsmi_get_{name}": functools.partial(get, name) for name in gpus[0]},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    (tmp_path / "dev/dri").mkdir(parents=True)
    for hip_id in range(3):
        (tmp_path / f"dev/dri/renderD{128 + hip_id}").touch()
    return gpus


def test_readings(gpus, tmp_path):
    [gpu] = amd.find(1, (), tmp_path)
    figures = {"memory_bandwidth": 0.4, "clock_mhz": 2100}
    assert gpu.read() == GpuReading(GpuMetrics(name_of(0), MODEL, **figures), ecc_errors=2)
    gpus[0]["violation_status"] = {"acc_counter": 2000, "acc_hbm_thrm": 350, "acc_ppt_pwr": 1000}
    assert gpu.read().gpu.throttled == 0.3
    assert gpu.read().gpu.throttled is None  # the counters have not moved


@pytest.mark.parametrize("blank", ["N/A", 0xFFFFFFFF, 2**64 - 1])
def test_blanks_are_unknown(gpus, tmp_path, blank):
    [gpu] = amd.find(1, (), tmp_path)
    for name in ("gpu_activity", "clock_info", "gpu_total_ecc_count"):
        gpus[0][name] = dict.fromkeys(gpus[0][name], blank)
    gpus[0]["violation_status"] = None
    assert gpu.read() == GpuReading(GpuMetrics(name_of(0), MODEL))


@pytest.mark.parametrize("blank", ["N/A", 0xFFFFFFFF, 2**64 - 1])
def test_a_blank_counter_does_not_say_that_the_gpu_is_cool(gpus, tmp_path, blank):
    gpus[0]["gpu_asic_info"] = {"market_name": "N/A"}
    [gpu] = amd.find(1, (), tmp_path)
    for ticks in (1000, 2000):
        gpus[0]["violation_status"] = {"acc_counter": ticks, "acc_hbm_thrm": blank}
        reading = gpu.read().gpu
    assert (reading.throttled, reading.model) == (None, "")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [2, 0]),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,GPU-000000000000abc2", "HIP_VISIBLE_DEVICES": "1"}, [2]),
    ],
)
def test_variables_choose_gpus(gpus, tmp_path, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [gpu.uuid for gpu in amd.find(8, (), tmp_path)] == list(map(name_of, expected))


def test_gpus_of_other_containers_and_partitions_are_left_out(gpus, tmp_path):
    (tmp_path / "dev/dri/renderD128").unlink()
    gpus[1]["gpu_compute_partition"] = "CPX"
    assert [gpu.uuid for gpu in amd.find(8, (), tmp_path)] == [name_of(2)]
