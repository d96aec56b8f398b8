"""The two import paths that saved files name. They are part of the file format."""

__all__: list[str] = []
