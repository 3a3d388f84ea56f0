"""Parses PTX text into instructions."""

import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str | None  # a predicate register, with a leading "!" if negated
    opcode: str
    modifiers: tuple[str, ...]  # the last is usually the type
    operands: tuple[str, ...]
    used_bytes_mask: int  # LLVM may widen an aligned load, and marks the bytes that it uses


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]

    @property
    def uses_atomic_results(self):
        """Whether the order of the atomics can change the outputs by more than rounding."""
        results = {x.operands[0] for x in self.instructions if x.opcode == "atom"}
        sources = (x.operands[x.opcode not in ("st", "red") :] for x in self.instructions)
        return not results.isdisjoint(re.findall(r"%\w+", " ".join(map(" ".join, sources))))


@functools.lru_cache(64)
def parse_ptx(ptx):
    """Returns the `Program` of the only kernel in `ptx`."""
    text = re.sub(r"//.*|\.loc\s.*", "", ptx.split(".section")[0])
    body = text[text.index("{", text.index(".entry")) + 1 : text.rindex("}")]
    instructions, labels, used_bytes_mask = [], {}, -1
    for statement in body.split(";"):
        prefix = re.match(r"(\s*(\$\w+:|[{}]))*\s*", statement)
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", prefix[0]), len(instructions))
        statement = statement[prefix.end() :].strip()
        if pragma := re.fullmatch(r'\.pragma "used_bytes_mask (\w+)"', statement):
            used_bytes_mask = int(pragma[1], 0)
        elif statement and not statement.startswith("."):
            guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            opcode, *modifiers = name.split(".")
            operands = tuple(re.findall(r"\{[^}]*\}|[^,\s]+", rest))
            instructions.append(
                Instruction(guard, opcode, tuple(modifiers), operands, used_bytes_mask)
            )
            used_bytes_mask = -1
    return Program(instructions, labels)


def split_vector(operand):
    """Returns the elements of `{a, b}`, or `[a]` for a scalar operand."""
    return [element.strip() for element in operand.strip("{}").split(",")]
