"""The compiled loops. They allocate nothing and check no bounds, so only the engine calls them.

A batch is worked through in chunks. Within one, a matrix has a row for each unit and a column for each sample, so that
every layer, however narrow, fills the CPU's vector registers.
"""

__all__: list[str] = []
