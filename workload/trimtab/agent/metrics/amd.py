"""Read AMD's GPUs for `reader`, through the AMD SMI of the image's own ROCm, 6.4 or newer."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.agent.metrics.gpus import GpuReading, amount, count, share, visible
from trimtab.protocol.metrics import GpuMetrics, torch_uuid

_UNAVAILABLE = (2, 3, 10)  # not supported, not yet implemented, no permission
_MOST = 0xFFFE  # of a 16-bit field, where only some calls turn the next value into "N/A"
_BLANKS = 2**32 - 1, 2**64 - 1  # of the firmware's 32-bit counters, and of the library's own
# Heat, in its four forms. The power cap ("ppt_pwr") is normal at full load.
_SLOWED = ("acc_prochot_thrm", "acc_socket_thrm", "acc_vr_thrm", "acc_hbm_thrm")


class AmdGpu:
    """One GPU. It remembers the calls that its driver lacks, and does not repeat them."""

    def __init__(self, smi: Any, handle: Any) -> None:
        self._smi, self._handle = smi, handle
        self._unavailable: set[tuple[Any, ...]] = set()
        self._violations: dict[str, Any] = {}
        self.names = self.get("gpu_enumeration_info") or {}
        self.hip_uuid: str = self.names.get("hip_uuid", "")
        self.uuid = torch_uuid(self.hip_uuid)
        model = (self.get("gpu_asic_info") or {}).get("market_name", "")
        self.model: str = "" if model == "N/A" else model

    def get(self, name: str, *arguments: Any) -> Any:
        """Return the result of `amdsmi_get_<name>`, or None. No error says that a GPU is lost."""
        try:
            if (name, *arguments) not in self._unavailable:
                return getattr(self._smi, f"amdsmi_get_{name}")(self._handle, *arguments)
        except self._smi.AmdSmiLibraryException as error:
            if error.get_error_code() in _UNAVAILABLE:
                self._unavailable.add((name, *arguments))
        except (self._smi.AmdSmiException, AttributeError, TypeError, ValueError):
            self._unavailable.add((name, *arguments))  # another release's call or layout
        return None

    def read(self) -> GpuReading:
        clock = self.get("clock_info", self._smi.AmdSmiClkType.GFX) or {}
        gpu = GpuMetrics(
            self.uuid,
            self.model,
            memory_bandwidth=share((self.get("gpu_activity") or {}).get("umc_activity")),
            throttled=self._throttled(),
            clock_mhz=amount(clock.get("clk"), most=_MOST),
        )
        errors = self.get("gpu_total_ecc_count") or {}
        return GpuReading(gpu, count(errors.get("uncorrectable_count")))

    def _throttled(self) -> float | None:
        """Return the share of the time since the last call in which heat slowed the GPU."""
        before, self._violations = self._violations, self.get("violation_status") or {}

        def growth(name: str) -> int | None:
            old, new = before.get(name), self._violations.get(name)
            if not (isinstance(old, int) and isinstance(new, int)):
                return None
            return None if old in _BLANKS or new in _BLANKS else new - old

        shares = [share(growth(name), growth("acc_counter")) for name in _SLOWED]
        return max((each for each in shares if each is not None), default=None)


def find(limit: int, known: Sequence[str], root: Path = Path("/")) -> list[AmdGpu]:
    """Return the GPUs in `known`, or else up to `limit` of the pod's own. Raises without ROCm."""
    smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    gpus = [AmdGpu(smi, handle) for handle in smi.amdsmi_get_processor_handles()]
    if known:
        return [gpu for gpu in gpus if gpu.uuid in known]
    if not all(gpu.names for gpu in gpus):  # the indices of the others would be in doubt
        return []
    # It reads sysfs, which shows the GPUs of other containers too.
    dri = root / "dev/dri"
    gpus = [gpu for gpu in gpus if os.access(dri / f"renderD{gpu.names['drm_render']}", os.W_OK)]
    gpus = [gpu for gpu in gpus if count(gpu.names["hip_id"]) is not None]
    gpus.sort(key=lambda gpu: gpu.names["hip_id"])
    hips = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    for listed in (os.environ.get("ROCR_VISIBLE_DEVICES"), hips):
        gpus = visible(gpus, listed, lambda gpu: gpu.hip_uuid)
    # A partition's sensors and errors are the whole GPU's, and so may be another tenant's.
    return [gpu for gpu in gpus[:limit] if gpu.get("gpu_compute_partition") in ("SPX", None)]
