"""One run: its folder, training, resuming and evaluation."""

__all__: list[str] = []
