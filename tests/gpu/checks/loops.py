"""The Elastic and Managed loops on several ranks, against one plain process."""

from tests.gpu.checks import ranks, training


def train(device, *loops):
    for loop in loops:
        for dtype in training.TOLERANCES:
            weights, _ = loop(device, dtype, training.STEPS)
            training.assert_plain(loop.__name__, weights, dtype)


def test_elastic():
    """With tensor parallelism, three ranks make replicas of unequal widths."""
    ranks.launch(3, train, training.elastic, training.tensor_parallel)


def test_managed():
    ranks.launch(2, train, training.ddp, training.fsdp2)
