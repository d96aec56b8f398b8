"""Matrix products of row-major matrices. At a network's sizes BLAS spends much of its time on copying them.

Each keeps a tile of the result in registers, and so does several multiplications for each number that it reads.
"""

from typing import Any

from numpy import float32

from sb3_softrl.engines.fast.kernels.compiling import inner, summing
from sb3_softrl.engines.fast.kernels.machine import (
    LANES,
    Floats,
    add_sums,
    at,
    fma,
    load,
    repeat,
    store,
    transpose_block,
)

#: The number of columns, ``n``, is always a multiple of this.
TILE = 2 * LANES
# So many rows of the second factor are used at a time, to stay in the first-level cache.
_DEPTH, _PANEL = 64, 32
# Two registers, which hold a tile's width of one row.
Pair = tuple[Any, Any]


@inner
def _read(row: Floats, j: int) -> Pair:
    return load(row, j), load(row, j + LANES)


@inner
def _write(row: Floats, j: int, pair: Pair) -> None:
    store(row, j, pair[0]), store(row, j + LANES, pair[1])


@inner
def _add_times(sums: Pair, number: float32, pair: Pair) -> Pair:
    return fma(repeat(number), pair[0], sums[0]), fma(repeat(number), pair[1], sums[1])


@inner
def _six_rows(matrix: Floats, step: int, i: int, m: int) -> tuple[Floats, ...]:
    """Rows ``i`` to ``i + 5``. Past the end, the last one is done again."""
    first, last = at(matrix, i * step), m - 1 - i
    upper = first, at(first, min(1, last) * step), at(first, min(2, last) * step)
    return (*upper, at(first, min(3, last) * step), at(first, min(4, last) * step), at(first, min(5, last) * step))


@inner
def add_product(c: Floats, a: Floats, row_step: int, column_step: int, b: Floats, m: int, depth: int, n: int) -> None:
    """``C += A·B`` for (m, depth) and (depth, n), where ``A[i, k] = a[i·row_step + k·column_step]``."""
    block = _DEPTH if column_step <= 128 else _DEPTH // 2  # Numbers that lie far apart compete for the same lines.
    for first in range(0, depth, block):
        for i in range(0, m, 6):
            a0, a1, a2, a3, a4, a5 = _six_rows(a, row_step, i, m)
            c0, c1, c2, c3, c4, c5 = _six_rows(c, n, i, m)
            for j in range(0, n, TILE):
                s0, s1, s2, s3, s4, s5 = (
                    _read(c0, j),
                    _read(c1, j),
                    _read(c2, j),
                    _read(c3, j),
                    _read(c4, j),
                    _read(c5, j),
                )
                for k in range(first, min(first + block, depth)):
                    row, p = _read(b, k * n + j), k * column_step
                    s0, s1, s2 = _add_times(s0, a0[p], row), _add_times(s1, a1[p], row), _add_times(s2, a2[p], row)
                    s3, s4, s5 = _add_times(s3, a3[p], row), _add_times(s4, a4[p], row), _add_times(s5, a5[p], row)
                _write(c0, j, s0), _write(c1, j, s1), _write(c2, j, s2)
                _write(c3, j, s3), _write(c4, j, s4), _write(c5, j, s5)


@inner
def transpose(result: Floats, a: Floats, m: int, n: int) -> None:
    """``Aᵀ`` for (m, n), both multiples of ``LANES``."""
    for i in range(0, m, LANES):
        for j in range(0, n, LANES):
            transpose_block(at(result, j * m + i), m, at(a, i * n + j), n)


@inner
def add_inner_products(c: Floats, a: Floats, b: Floats, m: int, p: int, n: int) -> None:
    """``C += A·Bᵀ`` for (m, n) and (p, n)."""
    tiled = p - p % 4
    for first in range(0, tiled, _PANEL):
        for i in range(0, m, 2):
            upper_row, lower_row = at(a, i * n), at(a, min(i + 1, m - 1) * n)
            for j in range(first, min(first + _PANEL, tiled), 4):
                b0, b1, b2, b3 = at(b, j * n), at(b, (j + 1) * n), at(b, (j + 2) * n), at(b, (j + 3) * n)
                upper0 = upper1 = upper2 = upper3 = lower0 = lower1 = lower2 = lower3 = repeat(float32(0))
                for k in range(0, n, LANES):
                    upper, lower = load(upper_row, k), load(lower_row, k)
                    x0, x1, x2, x3 = load(b0, k), load(b1, k), load(b2, k), load(b3, k)
                    upper0, lower0 = fma(upper, x0, upper0), fma(lower, x0, lower0)
                    upper1, lower1 = fma(upper, x1, upper1), fma(lower, x1, lower1)
                    upper2, lower2 = fma(upper, x2, upper2), fma(lower, x2, lower2)
                    upper3, lower3 = fma(upper, x3, upper3), fma(lower, x3, lower3)
                add_sums(at(c, i * p + j), upper0, upper1, upper2, upper3)
                if i + 1 < m:
                    add_sums(at(c, (i + 1) * p + j), lower0, lower1, lower2, lower3)
    for j in range(tiled, p):
        for i in range(m):
            c[i * p + j] += dot(at(a, i * n), at(b, j * n), n)


@summing
def dot(a: Floats, b: Floats, n: int) -> float32:
    result = float32(0)
    for k in range(n):
        result += a[k] * b[k]
    return result


@summing
def total(a: Floats, n: int) -> float32:
    result = float32(0)
    for k in range(n):
        result += a[k]
    return result


@inner
def fill(a: Floats, n: int, value: float32) -> None:
    for k in range(n):
        a[k] = value
