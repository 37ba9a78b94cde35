"""When something that recurs in env steps is due."""


def crossed(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies in (before, now]. Batches rarely land on one."""
    return every > 0 and now // every > before // every
