"""The files of models and replay buffers. Reading one runs none of its code, unless the caller says so."""

__all__: list[str] = []
