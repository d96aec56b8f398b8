"""Matrix products of row-major matrices. At a network's sizes BLAS spends much of its time on copying them.

Each keeps a tile of the result in eight registers, which is enough to keep the CPU's multipliers busy.
"""

from numpy import float32

from sb3_softrl.engines.fast.kernels.compiling import inner, summing
from sb3_softrl.engines.fast.kernels.machine import LANES, Floats, add_sums, at, fma, load, repeat, store

#: The number of columns, ``n``, is always a multiple of this.
TILE = 2 * LANES
# So many rows of the second factor are used at a time, to stay in the first-level cache.
_DEPTH, _PANEL = 64, 32


@inner
def add_product(c: Floats, a: Floats, row_step: int, column_step: int, b: Floats, m: int, depth: int, n: int) -> None:
    """``C += A·B`` for (m, depth) and (depth, n), where ``A[i, k] = a[i·row_step + k·column_step]``."""
    for first in range(0, depth, _DEPTH):
        for i in range(0, m, 4):
            i1, i2, i3 = min(i + 1, m - 1), min(i + 2, m - 1), min(i + 3, m - 1)  # The last row may be done again.
            a0, a1, a2, a3 = at(a, i * row_step), at(a, i1 * row_step), at(a, i2 * row_step), at(a, i3 * row_step)
            c0, c1, c2, c3 = at(c, i * n), at(c, i1 * n), at(c, i2 * n), at(c, i3 * n)
            for j in range(0, n, TILE):
                left0, left1, left2, left3 = load(c0, j), load(c1, j), load(c2, j), load(c3, j)
                r = j + LANES
                right0, right1, right2, right3 = load(c0, r), load(c1, r), load(c2, r), load(c3, r)
                for k in range(first, min(first + _DEPTH, depth)):
                    left, right, place = load(b, k * n + j), load(b, k * n + r), k * column_step
                    x0, x1, x2, x3 = repeat(a0[place]), repeat(a1[place]), repeat(a2[place]), repeat(a3[place])
                    left0, right0 = fma(x0, left, left0), fma(x0, right, right0)
                    left1, right1 = fma(x1, left, left1), fma(x1, right, right1)
                    left2, right2 = fma(x2, left, left2), fma(x2, right, right2)
                    left3, right3 = fma(x3, left, left3), fma(x3, right, right3)
                store(c0, j, left0), store(c1, j, left1), store(c2, j, left2), store(c3, j, left3)
                store(c0, r, right0), store(c1, r, right1), store(c2, r, right2), store(c3, r, right3)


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
