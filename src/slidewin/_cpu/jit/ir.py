"""The text of one LLVM function, with its declarations and its calling convention. Kernels use it through `Builder`."""

from __future__ import annotations

import re
from itertools import count as counter

from slidewin._cpu.jit.values import Pointer, Value
from slidewin._runtime.machine import Target

_ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
# Windows grows a stack only when the page just below it is touched, so a large frame must touch each page in turn.
# The step is half a page because on Arm LLVM leaves up to 1 KB of the frame above untouched.
_STACK_PROBES = '"probe-stack"="inline-asm" "stack-probe-size"="2048"'
_CALL_OF_AN_ADDRESS = re.compile(r"\bcall (?=\w+ %)")
_METADATA = '!0 = !{}\n!1 = !{!"branch_weights", i32 200, i32 1}\n!2 = !{i32 1}\n'

# These suffixes attach that metadata to an instruction.
CONSTANT_LOAD = ", !invariant.load !0"
LIKELY_BRANCH = ", !prof !1"
STREAMING_STORE = ", !nontemporal !2"


class FunctionText:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._parameters: list[str] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = counter()

    def module(self, name: str) -> str:
        body = "\n".join([*self._entry, *self._lines, "ret void"])
        declarations = "\n".join(self._declarations.values())
        parameters = ", ".join([f"i64 {each}" for each in self._parameters])
        attributes, convention = _ATTRIBUTES, "ccc"
        if "windows" in self.target.triple:
            attributes += f" {_STACK_PROBES}"
            if self.target.triple.startswith("x86_64"):  # on Arm, Windows calls as Linux does
                convention = "win64cc"
                body = _CALL_OF_AN_ADDRESS.sub("call win64cc ", body)
        return (
            f"define {convention} void @{name}({parameters}) {attributes} {{\n{body}\n}}\n{declarations}\n{_METADATA}"
        )

    def add_parameter(self) -> str:
        self._parameters.append(f"%p{len(self._parameters)}" if self._parameters else "%frame")
        return self._parameters[-1]

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Emits an instruction, and returns the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def reserve(self, type_: str) -> str:
        """Returns the name of a new slot on the stack."""
        name = f"%s{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {type_}")
        return name

    def call(self, result: str, name: str, *arguments: Value | Pointer | str) -> str:
        """Declares an intrinsic, and returns the text of a call to it."""
        texts = [str(argument) for argument in arguments]
        if name not in self._declarations:
            types = ", ".join(re.findall(r"<[^>]*>|\S+", text)[0] for text in texts)
            self._declarations[name] = f"declare {result} @llvm.{name}({types})"
        return f"call {result} @llvm.{name}({', '.join(texts)})"

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]
