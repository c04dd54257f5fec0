"""The makers' figures for dense 16-bit matrix products."""

import re

# In TFLOP/s. The first match counts.
_PEAKS = {
    r"\bH[12]00\b.*\bNVL\b": 835,
    r"\bH100\b.*\bPCIe\b": 756,
    r"\b(H100|G?H200)\b": 989,
    r"\bGB200\b": 2500,
    r"\bB200\b": 2250,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bMI(300|325)X\b": 1307,
    r"\bMI355X\b": 2500,
}


def of(device: str) -> float | None:
    """In FLOP/s, by the name that torch gives a whole GPU."""
    name = "" if "MIG" in device else device[:100]
    return next((peak * 1e12 for model, peak in _PEAKS.items() if re.search(model, name)), None)
