"""A later release may add to what an earlier one wrote, and do nothing else."""


def losses(old, new, path=""):
    """Each value of the JSON `old` that `new` lacks or has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}.{key} is gone" for key in old if key not in new]
        kept = (losses(old[key], new[key], f"{path}.{key}") for key in old if key in new)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        gone, kept = [], (losses(each, new[n], f"{path}[{n}]") for n, each in enumerate(old))
    else:
        same = old == new and isinstance(old, bool) == isinstance(new, bool)
        return [] if same else [f"{path} was {old!r}, and is {new!r}"]
    return gone + [loss for each in kept for loss in each]
