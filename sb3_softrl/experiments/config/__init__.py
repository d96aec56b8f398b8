"""From a YAML file in the zoo's format to constructor arguments and envs."""

__all__: list[str] = []
