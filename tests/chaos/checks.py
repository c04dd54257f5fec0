"""What must be true of a job that has ended, whatever was done to it."""

import collections

import torch

TOLERANCE = 1e-9


def check_result(board, weights, samples):
    """Given one plain process's weights and samples, returns the weights' greatest distance."""
    result = torch.load(board.folder / "result.pt")
    check_samples(result["trail"], board.journal("samples"), samples)
    return check_weights(result["weights"], weights)


def check_weights(actual, expected):
    assert actual.keys() == expected.keys(), "wrong weights: their names differ"
    distance = torch.stack([(actual[n] - expected[n]).abs().max() for n in expected]).max().item()
    assert distance <= TOLERANCE, f"wrong weights: {distance:.1e} from one plain process's"
    return distance


def check_samples(trail, entries, expected):
    """`trail` names the tries that the final state descends from, and `entries` tell of all."""
    steps = [step for step, _ in trail]
    assert steps == list(range(len(expected))), f"wrong samples: the steps that survive are {steps}"
    taken = collections.defaultdict(dict)
    for entry in entries:  # a step that one group does again replaces its earlier try
        taken[entry["step"], entry["plan"]][entry["rank"]] = entry["samples"]
    for step, plan in trail:
        trained = collections.Counter(i for share in taken[step, plan].values() for i in share)
        due = collections.Counter(expected[step])
        assert trained == due, (
            f"wrong samples: step {step} of Plan {plan} lost {list(due - trained)} "
            f"and repeated {list(trained - due)}"
        )
