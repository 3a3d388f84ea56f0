"""The instructions that use only a thread's own registers."""

import functools
import operator

import numpy as np

from harness.ptx_simulator.errors import check_modelled
from harness.ptx_simulator.program import split_vector
from harness.ptx_simulator.registers import get_dtype


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fuse_multiply_add(a, b, c):
    """Exact where the product fits 64 bits: in float32, or with a power of two."""
    return (a.astype(np.longdouble) * b + c).astype(a.dtype)


ELEMENTWISE = {
    "fma": _fuse_multiply_add,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_NAN_PROPAGATING = {"min": np.minimum, "max": np.maximum}
_RELATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}
_INTEGER_ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}


def check_modifiers(modifiers, *known):
    check_modelled(set(modifiers) <= set(known), modifiers)


def _execute_elementwise(opcode, registers, modifiers, result, *operands):
    *options, type_name = modifiers
    if options:
        check_modifiers(options, "rn", "NaN", "full")  # a GPU may round `div.full` differently
    function = (_NAN_PROPAGATING if "NaN" in options else ELEMENTWISE)[opcode]
    if type_name.endswith("x2"):  # two values packed in a register
        element_dtype = get_dtype(type_name[:-2])
        packed_type = f"b{16 * element_dtype.itemsize}"
        elements = (registers.read(x, packed_type).view(element_dtype) for x in operands)
        registers.write(result, function(*elements).view(get_dtype(packed_type)))
    else:
        registers.write(result, function(*(registers.read(x, type_name) for x in operands)))


def _execute_mov(registers, modifiers, result, value):
    (type_name,) = modifiers
    if "{" not in (value[0], result[0]):
        registers.write(result, registers.read(value, type_name))
        return
    elements = split_vector(value if value[0] == "{" else result)
    element_type = f"b{int(type_name[1:]) // len(elements)}"
    if value[0] == "{":
        packed = np.stack([registers.read(x, element_type) for x in elements], axis=1)
        registers.write(result, packed.view(get_dtype(type_name))[:, 0])
    else:
        unpacked = registers.read(value, type_name).view(get_dtype(element_type))
        for i, element in enumerate(elements):
            registers.write(element, unpacked[i :: len(elements)].copy())


def _execute_cvta(registers, modifiers, result, address):
    check_modifiers(modifiers, "to", "global", "u64")
    registers.write(result, registers.read(address, "u64"))


def _execute_cvt(registers, modifiers, result, value):
    *rounding, result_type, source_type = modifiers
    values, dtype = registers.read(value, source_type), get_dtype(result_type)
    if rounding and rounding[0] in _INTEGER_ROUNDINGS:
        values = _INTEGER_ROUNDINGS[rounding.pop(0)](values.astype(np.longdouble))
        if dtype.kind in "iu":  # saturates, and converts NaN to 0
            values = np.clip(np.nan_to_num(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    else:
        check_modelled("f" in result_type or "f" not in source_type, modifiers)
    check_modifiers(rounding, "rn")
    registers.write(result, values.astype(dtype))


def _execute_selp(registers, modifiers, result, a, b, condition):
    choices = (registers.read(x, *modifiers) for x in (a, b))
    registers.write(result, np.where(registers.read(condition, "pred"), *choices))


def _execute_setp(registers, modifiers, result, a, b, other=None):
    relation, *logic, type_name = modifiers
    check_modelled(relation.removesuffix("u") in _RELATIONS, relation)
    results = result.split("|")
    if type_name.endswith("x2"):  # one predicate for each half of the registers
        a, b = (registers.read(x, "b32").view(get_dtype(type_name[:-2])) for x in (a, b))
    else:
        a, b = registers.read(a, type_name), registers.read(b, type_name)
        check_modelled(len(results) == 1, result)
    flags = _RELATIONS[relation.removesuffix("u")](a, b)
    if relation.endswith("u"):  # unordered
        flags |= _RELATIONS["nan"](a, b)
    for i, register in enumerate(results):
        flag = flags[i :: len(results)]
        if logic:
            flag = ELEMENTWISE[logic[0]](flag, registers.read(other, "pred"))
        registers.write(register, flag)


def _execute_shift(function, registers, modifiers, result, value, distance):
    """NumPy, like PTX, shifts every bit out if the distance is the width or more."""
    values = registers.read(value, *modifiers)
    distances = np.minimum(registers.read(distance, "u32"), 8 * values.itemsize)
    registers.write(result, function(values, distances.astype(values.dtype)))


def _execute_shf(registers, modifiers, result, low, high, distance):
    direction, mode, _ = modifiers
    low, high, distance = (registers.read(x, "b32").astype("u8") for x in (low, high, distance))
    distance = distance & 31 if mode == "wrap" else np.minimum(distance, 32)
    bits = high << 32 | low
    registers.write(result, bits << distance >> 32 if direction == "l" else bits >> distance)


def _execute_bfe(registers, modifiers, result, value, start, length):
    values = registers.read(value, *modifiers)
    start, length = (registers.read(x, "u32").astype(values.dtype) for x in (start, length))
    unused = 8 * values.itemsize - length
    check_modelled(registers.select_active(start <= unused).all(), "a field past the top bit")
    registers.write(result, values << (unused - start) >> unused)


def _execute_bfi(registers, modifiers, result, field, base, start, length):
    field, base = (registers.read(x, *modifiers) for x in (field, base))
    start, length = (registers.read(x, "u32").astype(base.dtype) & 255 for x in (start, length))
    mask = ((1 << length) - 1) << start
    registers.write(result, base & ~mask | field << start & mask)


def _execute_prmt(registers, modifiers, result, a, b, selectors):
    check_modifiers(modifiers, "b32")
    source = np.stack([registers.read(x, "b32") for x in (a, b)], axis=1).view(np.int8)
    nibbles = registers.read(selectors, "b32")[:, None] >> np.arange(0, 16, 4)
    selected = np.take_along_axis(source, nibbles & 7, axis=1)
    registers.write(result, np.where(nibbles & 8, selected >> 7, selected).view(np.uint32)[:, 0])


def _execute_popc(registers, modifiers, result, value):
    registers.write(result, np.bitwise_count(registers.read(value, *modifiers)))


def _execute_clz(registers, modifiers, result, value):
    bits = registers.read(value, *modifiers)
    for distance in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> distance
    registers.write(result, np.bitwise_count(~bits))


def _execute_brev(registers, modifiers, result, value):
    values = registers.read(value, *modifiers)
    reversed_bytes = np.packbits(np.unpackbits(values.view(np.uint8)), bitorder="little")
    registers.write(result, reversed_bytes.view(values.dtype).byteswap())


def _multiply_integers(registers, modifiers, a, b):
    """Returns the product and its type name."""
    *form, type_name = modifiers
    check_modifiers(form, "lo", "hi", "wide")
    a, b, width = registers.read(a, type_name), registers.read(b, type_name), int(type_name[1:])
    if "lo" in form:
        return a * b, type_name
    wide_type = f"{type_name[0]}{2 * width}"
    product = a.astype(object if width == 64 else get_dtype(wide_type)) * b
    return (
        (product, wide_type) if "wide" in form else ((product >> width).astype(a.dtype), type_name)
    )


def _execute_mul(registers, modifiers, result, a, b):
    if "f" in modifiers[-1]:
        _execute_elementwise("mul", registers, modifiers, result, a, b)
    else:
        registers.write(result, _multiply_integers(registers, modifiers, a, b)[0])


def _execute_mad(registers, modifiers, result, a, b, c):
    check_modelled("f" not in modifiers[-1], "a fused multiply-add")
    product, type_name = _multiply_integers(registers, modifiers, a, b)
    registers.write(result, product + registers.read(c, type_name))


HANDLERS = {
    **{opcode: functools.partial(_execute_elementwise, opcode) for opcode in ELEMENTWISE},
    "bfe": _execute_bfe,
    "bfi": _execute_bfi,
    "brev": _execute_brev,
    "clz": _execute_clz,
    "cvt": _execute_cvt,
    "cvta": _execute_cvta,
    "mad": _execute_mad,
    "mov": _execute_mov,
    "mul": _execute_mul,
    "popc": _execute_popc,
    "prmt": _execute_prmt,
    "selp": _execute_selp,
    "setp": _execute_setp,
    "shf": _execute_shf,
    "shl": functools.partial(_execute_shift, np.left_shift),
    "shr": functools.partial(_execute_shift, np.right_shift),
}
