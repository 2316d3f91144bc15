"""Turns the PTX of one kernel into a list of instructions."""

import re
from dataclasses import dataclass, field


class UnsupportedError(Exception):
    """The PTX uses something that the executor does not know."""


@dataclass(frozen=True)
class Instruction:
    """In `@!%p1 ld.global.b32 %r1, [%rd1+4]`, the guard is `!%p1`, the opcode `ld.global.b32`, and the type `b32`."""

    text: str
    guard: str | None
    opcode: str
    operands: tuple[str, ...]

    @property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

    @property
    def type(self) -> str:
        return self.parts[-1]


@dataclass
class Kernel:
    """`parameters` gives each parameter's size in bits, and `labels` each label's position in `instructions`."""

    parameters: dict[str, int]
    registers: set[str] = field(default_factory=set)
    labels: dict[str, int] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


COMMENT_OR_LOCATION = re.compile(r"//.*|\.loc\s.*")
ENTRY = re.compile(r"\.entry \w+\((?P<parameters>.*?)\).*?\{(?P<body>.*?)(\.file|\.section|\Z)", re.DOTALL)
PARAMETER = re.compile(r"\.param \.[usb](?P<bits>\d+)[^,]*\s(?P<name>\w+)")
SCOPE_OR_LABEL = re.compile(r"\s*(?:[{}]|(?P<label>[\w$]+):)")
DECLARATION = re.compile(r"\.reg\s*\.\w+\s+(?P<names>.*)")
LOCAL_ARRAY = re.compile(r"\.local .* (?P<name>\w+)\[\d+\]")
INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<opcode>\S+) ?(?P<operands>.*)")
OPERAND = re.compile(r"\{.*?\}|[^,]+")


def parse(ptx: str) -> Kernel:
    entry = ENTRY.search(COMMENT_OR_LOCATION.sub("", ptx))
    kernel = Kernel({found["name"]: int(found["bits"]) for found in PARAMETER.finditer(entry["parameters"])})
    for statement in entry["body"].split(";"):
        while prefix := SCOPE_OR_LABEL.match(statement):
            if prefix["label"]:
                kernel.labels[prefix["label"]] = len(kernel.instructions)
            statement = statement[prefix.end() :]
        statement = " ".join(statement.split())
        if declaration := DECLARATION.fullmatch(statement):
            kernel.registers.update(_declared_names(declaration["names"]))
        elif local := LOCAL_ARRAY.fullmatch(statement):
            kernel.registers.add(local["name"])  # LLVM leaves unused ones behind. No known instruction accesses them.
        elif statement and not statement.startswith(".pragma"):
            kernel.instructions.append(_instruction(statement))
    return kernel


def _declared_names(names: str) -> list[str]:
    """`%r<3>` declares %r0, %r1 and %r2."""
    if numbered := re.fullmatch(r"(\S+)<(\d+)>", names):
        return [f"{numbered[1]}{number}" for number in range(int(numbered[2]))]
    return names.replace(" ", "").split(",")


def _instruction(text: str) -> Instruction:
    found = INSTRUCTION.fullmatch(text)
    operands = OPERAND.findall(found["operands"].replace(" ", ""))
    return Instruction(text, found["guard"], found["opcode"], tuple(operands))


def elements(operand: str) -> list[str]:
    """The operands in a vector such as `{%r1,%r2}`. A lone operand is a vector of one."""
    return operand.strip("{}").split(",")


def literal_bits(operand: str) -> int | None:
    """The 64 bits of a number such as `-1`, `0x7FU` or the float `0f3F800000`, or None if this is no number."""
    if operand.startswith(("0f", "0d")):
        return int(operand[2:], 16)
    if operand[0] in "-0123456789":
        return int(operand.removesuffix("U"), 0) % 2**64
    return None
