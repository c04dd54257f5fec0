"""The error that Trimtab's loops raise when another attempt would do no good, or would do harm."""


class Fatal(RuntimeError):
    """The script or its spec must change. A worker that dies of this fails its job at once."""
