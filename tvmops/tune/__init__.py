"""`python -m tvmops.tune`: searches a schedule's knobs for the fastest setting on one chip."""

__all__: list[str] = []
