"""The engine that runs a stock MLP on the CPU by hand, on the memory of its torch weights. Users call it numpy."""

__all__: list[str] = []
