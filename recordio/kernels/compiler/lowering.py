"""Implements the functions of `intrinsics` in LLVM IR. Importing this module imports Numba.

Every memory access honors NUMBA_BOUNDSCHECK, so that fuzzing detects out-of-bounds accesses.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from fastcrc import crc32
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.core.cgutils import _StructProxy as ArrayValue
from numba.core.typing import Signature
from numba.extending import lower_builtin, overload, type_callable

from recordio.kernels.compiler import intrinsics
from recordio.kernels.compiler.intrinsics import load_i64, load_u8, update_crc_byte, update_crc_word
from recordio.system import IS_WINDOWS, READ_AHEAD_ADVICE
from recordio.types import Bytes

# Takes an `_Emitter` and the arguments of an intrinsic, emits instructions, and returns the result.
_EmitFunction: TypeAlias = Callable[..., object]

JIT_OPTIONS: dict[str, object] = {
    "_nrt": False,  # no reference counting and no allocation
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "boundscheck": bool(config.BOUNDSCHECK),
}
_NUMBA_TYPES = {
    "int": types.int64,
    "float": types.float64,
    "bool": types.boolean,
    "Bytes": types.Array(types.uint8, 1, "C", readonly=True),
    "Buffer": types.Array(types.uint8, 1, "C"),
    "Ints": types.Array(types.int64, 1, "C"),
    "ReadOnlyInts": types.Array(types.int64, 1, "C", readonly=True),
    "IntTable": types.Array(types.int64, 2, "C"),
    "Floats": types.Array(types.float32, 1, "C"),
    "Doubles": types.Array(types.float64, 1, "C"),
}
I1, I8, I32, I64 = (ir.IntType(width) for width in (1, 8, 32, 64))
F32 = ir.FloatType()

_CRC_MASK = 0xFFFFFFFF  # the initial state, and the final XOR
_CRC_LANE_SIZE = 128
# Entry `256 * i + byte` is the state that results from `byte << 8 * i` after one lane of zeros.
_CRC_LANE_SHIFT_TABLE = np.array(
    [
        crc32.iscsi(bytes(_CRC_LANE_SIZE), (byte << shift) ^ _CRC_MASK) ^ _CRC_MASK
        for shift in (0, 8, 16, 24)
        for byte in range(256)
    ],
    np.int64,
)


def get_numba_type(annotation: str) -> types.Type:
    """Return the type for an annotation's text. A name that ends in `Table` is an `IntTable`."""
    return _NUMBA_TYPES["IntTable" if annotation.endswith("Table") else annotation]


class _Emitter:
    """Numba's context and IR builder, with instruction sequences that several intrinsics use."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder

    def get_pointer(
        self, array: ArrayValue, index: ir.Value, item_count: ir.Value, pointee_type: ir.Type = I8
    ) -> ir.Value:
        """Return a pointer to `array[index]`, through which `item_count` items will be accessed."""
        builder = self.builder
        item_count = I64(item_count) if isinstance(item_count, int) else item_count
        if self.context.enable_boundscheck:
            is_negative = builder.icmp_signed("<", builder.or_(index, item_count), I64(0))
            is_past_end = builder.icmp_signed(">", builder.add(index, item_count), array.nitems)
            with builder.if_then(builder.or_(is_negative, is_past_end)):
                self.context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))
        return builder.bitcast(builder.gep(array.data, [index]), pointee_type.as_pointer())

    def call_function(self, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call a C function or an LLVM intrinsic."""
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)


def _register_intrinsic(
    intrinsic: Callable[..., object], return_type: types.Type, emit_function: _EmitFunction
) -> None:
    """Tell Numba the return type of `intrinsic`, and how to compile calls of it."""

    def infer_type(*argument_types: types.Type) -> types.Type:
        return return_type

    infer_type.__wrapped__ = intrinsic  # type: ignore[attr-defined]
    type_callable(intrinsic)(lambda context: infer_type)

    def lower_call(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        arguments = []
        for value_type, value in zip(signature.args, values, strict=True):
            if isinstance(value_type, types.Array):
                arguments.append(context.make_array(value_type)(context, builder, value))
            else:
                scalar_type = types.float32 if value_type in types.real_domain else types.int64
                arguments.append(context.cast(builder, value, value_type, scalar_type))
        result = emit_function(_Emitter(context, builder), *arguments)
        return context.get_dummy_value() if return_type is types.none else result

    lower_builtin(intrinsic, types.VarArg(types.Any))(lower_call)


# Memory and bits.


def _emit_load_item(emitter: _Emitter, values: ArrayValue, index: ir.Value) -> ir.Value:
    return emitter.builder.load(emitter.get_pointer(values, index, 1, I64))


def _emit_load(
    value_type: ir.Type, emitter: _Emitter, data: ArrayValue, offset: ir.Value
) -> ir.Value:
    pointer = emitter.get_pointer(data, offset, value_type.width // 8, value_type)
    return emitter.builder.zext(emitter.builder.load(pointer, align=1), I64)


def _emit_store(
    value_type: ir.Type, emitter: _Emitter, data: ArrayValue, offset: ir.Value, value: ir.Value
) -> None:
    value = emitter.builder.trunc(value, value_type)
    pointer = emitter.get_pointer(data, offset, value_type.width // 8, value_type)
    emitter.builder.store(value, pointer, align=1)


def _emit_view(
    array_type: types.Array, emitter: _Emitter, address: ir.Value, item_count: ir.Value
) -> ir.Value:
    context, builder = emitter.context, emitter.builder
    array = context.make_array(array_type)(context, builder)
    item_size = I64(array_type.dtype.bitwidth // 8)
    data = builder.inttoptr(address, context.get_data_type(array_type.dtype).as_pointer())
    context.populate_array(
        array, data=data, shape=[item_count], strides=[item_size], itemsize=item_size, meminfo=None
    )
    return array._getvalue()


def _emit_copy_bytes(
    emitter: _Emitter,
    target: ArrayValue,
    target_offset: ir.Value,
    source: ArrayValue,
    source_offset: ir.Value,
    size: ir.Value,
) -> None:
    target_pointer = emitter.get_pointer(target, target_offset, size)
    source_pointer = emitter.get_pointer(source, source_offset, size)
    cgutils.raw_memcpy(emitter.builder, target_pointer, source_pointer, size, 1)


def _emit_shift_right(emitter: _Emitter, value: ir.Value, bit_count: ir.Value) -> ir.Value:
    return emitter.builder.lshr(value, bit_count)


def _emit_count_leading_zeros(emitter: _Emitter, value: ir.Value) -> ir.Value:
    return emitter.builder.ctlz(value, I1(0))  # the flag makes the result defined for 0


def _emit_count_trailing_zeros(emitter: _Emitter, value: ir.Value) -> ir.Value:
    return emitter.builder.cttz(value, I1(0))


def _emit_count_ones(emitter: _Emitter, value: ir.Value) -> ir.Value:
    return emitter.builder.ctpop(value)


def _emit_find_varint_ends(emitter: _Emitter, data: ArrayValue, offset: ir.Value) -> ir.Value:
    builder = emitter.builder
    vector_type = ir.VectorType(I8, 64)
    vector = builder.load(emitter.get_pointer(data, offset, 64, vector_type), align=1)
    return builder.bitcast(builder.icmp_signed(">=", vector, vector_type(None)), I64)


# Pixels.


def _emit_load_as_float(emitter: _Emitter, values: ArrayValue, index: ir.Value) -> ir.Value:
    item_type = values.data.type.pointee
    value = emitter.builder.load(emitter.get_pointer(values, index, 1, item_type))
    return value if item_type == F32 else emitter.builder.uitofp(value, F32)


def _emit_store_from_float(
    emitter: _Emitter, values: ArrayValue, index: ir.Value, value: ir.Value
) -> None:
    builder = emitter.builder
    item_type = values.data.type.pointee
    if item_type != F32:
        value = builder.fptosi(builder.fadd(value, F32(0.5)), I32)
        value = emitter.call_function("llvm.smax.i32", I32, value, I32(0))
        value = emitter.call_function("llvm.smin.i32", I32, value, I32(255))
        value = builder.trunc(value, I8)
    builder.store(value, emitter.get_pointer(values, index, 1, item_type))


def _emit_store_weighted_sum(emitter: _Emitter, *arguments: ir.Value) -> None:
    target, target_index, source, source_index, stride, weights, weight_index, tap_count = arguments
    builder = emitter.builder
    vector_type = ir.VectorType(F32, 4)
    accumulator = cgutils.alloca_once(builder, vector_type)
    builder.store(vector_type(None), accumulator)
    with cgutils.for_range(builder, tap_count) as loop:
        index = builder.add(source_index, builder.mul(loop.index, stride))
        pixel = builder.load(emitter.get_pointer(source, index, 4, vector_type), align=4)
        weight_pointer = emitter.get_pointer(weights, builder.add(weight_index, loop.index), 1, F32)
        # Broadcast the weight to all four lanes.
        weight = builder.insert_element(vector_type(None), builder.load(weight_pointer), I32(0))
        weight = builder.shuffle_vector(weight, weight, ir.VectorType(I32, 4)(None))
        total = builder.load(accumulator)
        total = emitter.call_function("llvm.fmuladd.v4f32", vector_type, pixel, weight, total)
        builder.store(total, accumulator)
    total = builder.load(accumulator)
    builder.store(total, emitter.get_pointer(target, target_index, 4, vector_type), align=4)


# Files.


def _emit_open_file(emitter: _Emitter, paths: ArrayValue, path_offset: ir.Value) -> ir.Value:
    path = emitter.get_pointer(paths, path_offset, 1)
    if IS_WINDOWS:
        generic_read, share_all, open_existing, null = I32(1 << 31), I32(7), I32(3), I64(0)
        return emitter.call_function(
            "CreateFileW", I64, path, generic_read, share_all, null, open_existing, I32(0), null
        )
    descriptor = emitter.call_function("open", I32, path, I32(os.O_RDONLY | os.O_CLOEXEC))
    return emitter.builder.sext(descriptor, I64)


def _emit_read_file(
    emitter: _Emitter,
    descriptor: ir.Value,
    target: ArrayValue,
    target_offset: ir.Value,
    size: ir.Value,
    file_offset: ir.Value,
) -> ir.Value:
    builder = emitter.builder
    buffer = emitter.get_pointer(target, target_offset, size)
    if not IS_WINDOWS:
        descriptor = builder.trunc(descriptor, I32)
        return emitter.call_function("pread", I64, descriptor, buffer, size, file_offset)
    byte_count = cgutils.alloca_once(builder, I32)
    overlapped_type = ir.ArrayType(I64, 4)  # OVERLAPPED, whose third word is the file offset
    overlapped = cgutils.alloca_once(builder, overlapped_type)
    builder.store(builder.insert_value(overlapped_type(None), file_offset, 2), overlapped)
    status = emitter.call_function(
        "ReadFile", I32, descriptor, buffer, builder.trunc(size, I32), byte_count, overlapped
    )
    has_failed = builder.icmp_signed("==", status, I32(0))
    return builder.select(has_failed, I64(-1), builder.zext(builder.load(byte_count), I64))


def _emit_prefetch_range(
    emitter: _Emitter, descriptor: ir.Value, file_offset: ir.Value, size: ir.Value
) -> None:
    if READ_AHEAD_ADVICE is not None:
        descriptor = emitter.builder.trunc(descriptor, I32)
        advice = I32(READ_AHEAD_ADVICE)
        emitter.call_function("posix_fadvise", I32, descriptor, file_offset, size, advice)


def _emit_close_file(emitter: _Emitter, descriptor: ir.Value) -> None:
    if IS_WINDOWS:
        emitter.call_function("CloseHandle", I32, descriptor)
    else:
        emitter.call_function("close", I32, emitter.builder.trunc(descriptor, I32))


# CRC32C.


def _emit_crc_update(
    value_type: ir.Type, emitter: _Emitter, state: ir.Value, value: ir.Value
) -> ir.Value:
    """Update `state` with an I8 or I64 value, using the CPU's CRC instruction if it has one."""
    builder = emitter.builder
    triple, _, features = emitter.context.codegen().magic_tuple()
    value = builder.trunc(value, value_type)
    state32 = builder.trunc(state, I32)
    if "+sse4.2" in features:
        if value_type == I64:
            return emitter.call_function("llvm.x86.sse42.crc32.64.64", I64, state, value)
        state32 = emitter.call_function("llvm.x86.sse42.crc32.32.8", I32, state32, value)
    elif "+crc" in features.split(",") or triple.startswith("arm64-apple"):
        if value_type == I64:
            state32 = emitter.call_function("llvm.aarch64.crc32cx", I32, state32, value)
        else:
            value = builder.zext(value, I32)
            state32 = emitter.call_function("llvm.aarch64.crc32cb", I32, state32, value)
    else:
        return _emit_crc_table_lookup(builder, state, value)
    return builder.zext(state32, I64)


def _emit_crc_table_lookup(builder: ir.IRBuilder, state: ir.Value, value: ir.Value) -> ir.Value:
    """Update `state` with slicing-by-8, in which the lookups for a word's bytes are independent."""
    byte_count = value.type.width // 8
    table = builder.module.globals.get("crc_table") or cgutils.global_constant(
        builder, "crc_table", ir.ArrayType(I32, 8 * 256)(_build_crc_table())
    )
    word = builder.xor(state, builder.zext(value, I64))
    state = builder.lshr(word, I64(8)) if byte_count == 1 else I64(0)
    for index in range(byte_count):
        byte = builder.and_(builder.lshr(word, I64(8 * index)), I64(255))
        entry_index = builder.add(byte, I64(256 * (byte_count - 1 - index)))
        entry = builder.load(builder.gep(table, [I64(0), entry_index]))
        state = builder.xor(state, builder.zext(entry, I64))
    return state


@functools.cache
def _build_crc_table() -> list[int]:
    """Return the contribution to the state of each byte value, followed by 0 to 7 zero bytes."""
    messages = (bytes([byte]) + bytes(zero_count) for zero_count in range(8) for byte in range(256))
    return [crc32.iscsi(message, _CRC_MASK) ^ _CRC_MASK for message in messages]


def _compute_crc32c(data: Bytes, start: int, stop: int) -> int:
    """Compute four independent lanes at a time, to hide the instruction's three-cycle latency."""
    state = _CRC_MASK
    while stop - start >= 4 * _CRC_LANE_SIZE:
        lane0 = lane1 = lane2 = lane3 = 0
        for offset in range(start, start + _CRC_LANE_SIZE, 8):
            lane0 = update_crc_word(lane0, load_i64(data, offset))
            lane1 = update_crc_word(lane1, load_i64(data, offset + _CRC_LANE_SIZE))
            lane2 = update_crc_word(lane2, load_i64(data, offset + 2 * _CRC_LANE_SIZE))
            lane3 = update_crc_word(lane3, load_i64(data, offset + 3 * _CRC_LANE_SIZE))
        for lane in (lane0, lane1, lane2, lane3):
            table = _CRC_LANE_SHIFT_TABLE
            low = table[state & 255] ^ table[256 + (state >> 8 & 255)]
            high = table[512 + (state >> 16 & 255)] ^ table[768 + (state >> 24 & 255)]
            state = low ^ high ^ lane
        start += 4 * _CRC_LANE_SIZE
    while stop - start >= 8:
        state = update_crc_word(state, load_i64(data, start))
        start += 8
    while start < stop:
        state = update_crc_byte(state, load_u8(data, start))
        start += 1
    return state ^ _CRC_MASK


_BUFFER, _FLOATS = _NUMBA_TYPES["Buffer"], _NUMBA_TYPES["Floats"]

_register_intrinsic(intrinsics.load_item, types.int64, _emit_load_item)
_register_intrinsic(intrinsics.load_u8, types.int64, functools.partial(_emit_load, I8))
_register_intrinsic(intrinsics.load_u32, types.int64, functools.partial(_emit_load, I32))
_register_intrinsic(intrinsics.load_i64, types.int64, functools.partial(_emit_load, I64))
_register_intrinsic(intrinsics.store_u8, types.none, functools.partial(_emit_store, I8))
_register_intrinsic(intrinsics.store_u32, types.none, functools.partial(_emit_store, I32))
_register_intrinsic(intrinsics.store_i64, types.none, functools.partial(_emit_store, I64))
_register_intrinsic(intrinsics.view_bytes, _BUFFER, functools.partial(_emit_view, _BUFFER))
_register_intrinsic(intrinsics.view_floats, _FLOATS, functools.partial(_emit_view, _FLOATS))
_register_intrinsic(intrinsics.copy_bytes, types.none, _emit_copy_bytes)
_register_intrinsic(intrinsics.shift_right, types.int64, _emit_shift_right)
_register_intrinsic(intrinsics.count_leading_zeros, types.int64, _emit_count_leading_zeros)
_register_intrinsic(intrinsics.count_trailing_zeros, types.int64, _emit_count_trailing_zeros)
_register_intrinsic(intrinsics.count_ones, types.int64, _emit_count_ones)
_register_intrinsic(intrinsics.find_varint_ends, types.int64, _emit_find_varint_ends)
_register_intrinsic(intrinsics.load_as_float, types.float32, _emit_load_as_float)
_register_intrinsic(intrinsics.store_from_float, types.none, _emit_store_from_float)
_register_intrinsic(intrinsics.store_weighted_sum, types.none, _emit_store_weighted_sum)
_register_intrinsic(intrinsics.open_file, types.int64, _emit_open_file)
_register_intrinsic(intrinsics.read_file, types.int64, _emit_read_file)
_register_intrinsic(intrinsics.prefetch_range, types.none, _emit_prefetch_range)
_register_intrinsic(intrinsics.close_file, types.none, _emit_close_file)
_register_intrinsic(
    intrinsics.update_crc_byte, types.int64, functools.partial(_emit_crc_update, I8)
)
_register_intrinsic(
    intrinsics.update_crc_word, types.int64, functools.partial(_emit_crc_update, I64)
)
overload(intrinsics.compute_crc32c, jit_options=JIT_OPTIONS, strict=False)(
    lambda data, start, stop: _compute_crc32c
)
