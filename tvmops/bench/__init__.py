"""`python -m tvmops.bench`: our kernels beside each installed peer and the hardware's limit."""

__all__: list[str] = []
