"""The part of Trimtab that runs in a training pod. Only what `__all__` lists is public."""

__all__: list[str] = []
