"""The compiled loops. They allocate nothing and check no bounds, so only the engine calls them.

A batch is worked through in chunks. Within one, a matrix has a row for each unit and a column for each sample, so that
every layer, however narrow, fills the CPU's vector registers.

A kernel is compiled for fixed types, so no size causes another compilation. Python calls it unchecked, so every array
from outside must come through ``plain``. No flag may let the compiler assume that a number is finite. A call takes
about 10⁸ multiplications at most, since Python cannot answer Ctrl-C meanwhile.
"""

__all__: list[str] = []
