"""`python matmul.py COUNT`: time and check a product on each GPU, and print lines of JSON.

`processors` runs it by path. It imports nothing of Trimtab's.
"""

from __future__ import annotations

import json
import sys
import time

import torch

_SIZE = 4096
_SECONDS = 0.5
_PRODUCTS_PER_CHECK = 20


def multiply(device: torch.device, size: int = _SIZE) -> tuple[float, bool]:
    """Return the device's FLOP/s, and whether any product that was checked was wrong.

    The entries are -1, 0 and 1, so every partial sum is a small integer, which half precision holds
    exactly in whatever order it is added up. A healthy GPU is therefore right to the last bit.
    """
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=generator, dtype=torch.int8)
    a, b = left.to(device).half(), right.to(device).half()
    first = a @ b
    # Freivalds' check, which costs the CPU three products with a vector.
    vector = torch.randint(1, 1000, (size,), generator=generator).double()
    expected = left.double() @ (right.double() @ vector)
    wrong = not torch.equal(first.cpu().double() @ vector, expected)
    best, end = 0.0, time.monotonic() + _SECONDS
    while not best or time.monotonic() < end:
        start = time.monotonic()
        for _ in range(_PRODUCTS_PER_CHECK):
            product = a @ b
        wrong |= not torch.equal(product, first)  # which also waits for the GPU
        best = max(best, 2 * size**3 * _PRODUCTS_PER_CHECK / (time.monotonic() - start))
    return best, wrong


def _print_json(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main(count: int) -> None:
    kind = torch.device(torch._C._get_accelerator()).type
    gpu = torch.get_device_module(kind)
    for index in range(0 if kind == "cpu" else min(count, gpu.device_count())):
        model = gpu.get_device_name(index)
        _print_json(index=index, model=model)
        try:
            flops, wrong = multiply(torch.device(kind, index))
        except RuntimeError as error:
            _print_json(index=index, model=model, error=str(error).partition("\n")[0] or "an error")
        else:
            _print_json(index=index, model=model, flops=flops, wrong=wrong)


if __name__ == "__main__":
    main(int(sys.argv[1]))
