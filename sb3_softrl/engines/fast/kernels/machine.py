"""Pointers and vector registers, which Numba lacks. LLVM maps them to whatever the CPU has."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

#: The floats in a register.
LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8

# Its callers leave out the first argument, which a type checker cannot know.
intrinsic: Any = extending.intrinsic

# A pointer to float32 numbers. It can be indexed, and nothing checks the index.
Floats = Any
_POINTER, _VECTOR = types.CPointer(types.float32), ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(f"Lanes{LANES}")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes()


def _emit(signature: Any, build: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda context, builder, _, arguments: build(builder, *arguments)


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(order))(list(order)))


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    """The pointer to an array's first element."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), build


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """The pointer to ``pointer[index]``."""
    return _emit(pointer(pointer, types.intp), lambda builder, pointer, index: builder.gep(pointer, [index]))


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """``pointer[index : index + LANES]``."""

    def build(builder: Any, pointer: Any, index: Any) -> Any:
        return builder.load(builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer()), align=4)

    return _emit(_LANES(_POINTER, types.intp), build)


@intrinsic
def store(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """``pointer[index : index + LANES] = lanes``."""

    def build(builder: Any, pointer: Any, index: Any, lanes: Any) -> None:
        builder.store(lanes, builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer()), align=4)

    return _emit(types.void(_POINTER, types.intp, _LANES), build)


@intrinsic
def repeat(_: Any, number: Any) -> Any:
    """One number in every lane."""

    def build(builder: Any, number: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return _emit(_LANES(types.float32), build)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a·b + c`` in each lane."""

    def build(builder: Any, *terms: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), terms)

    return _emit(_LANES(_LANES, _LANES, _LANES), build)


@intrinsic
def add_sums(_: Any, pointer: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """``pointer[:4] += a.sum(), b.sum(), c.sum(), d.sum()``."""

    def build(builder: Any, pointer: Any, a: Any, b: Any, c: Any, d: Any) -> None:
        def folded(first: Any, second: Any, pattern: tuple[int, ...]) -> Any:
            """Within each four lanes, which is where shuffles are cheap: lane i plus lane i + 2."""
            order = [group + lane for group in range(0, LANES, 4) for lane in pattern]
            return builder.fadd(*(_shuffle(builder, first, second, [i + gap for i in order]) for gap in (0, 2)))

        interleaved = 0, LANES, 1, LANES + 1
        sums = folded(folded(a, b, interleaved), folded(c, d, interleaved), (0, 1, LANES, LANES + 1))
        while (half := sums.type.count // 2) >= 4:
            sums = builder.fadd(*(_shuffle(builder, sums, sums, range(first, first + half)) for first in (0, half)))
        target = builder.bitcast(pointer, sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(target, align=4), sums), target, align=4)

    return _emit(types.void(_POINTER, _LANES, _LANES, _LANES, _LANES), build)


@intrinsic
def transpose_block(_: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Copy ``LANES`` rows of ``LANES`` numbers into columns. The steps are from one row to the next."""

    def build(builder: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> None:
        def row(pointer: Any, step: Any, index: int) -> Any:
            return builder.bitcast(builder.gep(pointer, [builder.mul(step, step.type(index))]), _VECTOR.as_pointer())

        rows = [builder.load(row(source, source_step, i), align=4) for i in range(LANES)]
        for size in (LANES >> power for power in range(1, LANES.bit_length())):  # Swap the off-diagonal blocks.
            upper = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
            for i in (i for i in range(LANES) if not i & size):
                both = rows[i], rows[i + size]
                rows[i], rows[i + size] = (_shuffle(builder, *both, [k + gap for k in upper]) for gap in (0, size))
        for i in range(LANES):
            builder.store(rows[i], row(target, target_step, i), align=4)

    return _emit(types.void(_POINTER, types.intp, _POINTER, types.intp), build)


@intrinsic
def power_of_two(_: Any, rounded: Any) -> Any:
    """2ᵏ, from a float whose lowest bits hold the integer k."""

    def build(builder: Any, rounded: Any) -> Any:
        bits = ir.IntType(32)
        exponent = builder.add(builder.bitcast(rounded, bits), bits(127))
        return builder.bitcast(builder.shl(exponent, bits(23)), ir.FloatType())

    return _emit(types.float32(types.float32), build)


@intrinsic
def next_uniform(_: Any, function: Any, state: Any) -> Any:
    """A NumPy generator's ``random()``, from the addresses that its bit generator's ``ctypes`` interface gives."""

    def build(builder: Any, function: Any, state: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [cgutils.voidptr_t])
        return builder.call(builder.inttoptr(function, kind.as_pointer()), [builder.inttoptr(state, cgutils.voidptr_t)])

    return _emit(types.float64(types.intp, types.intp), build)
