"""A generated model: straight-line entries that can be printed as source, and made smaller."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

Shape = tuple[int, ...]

FLOATS = ("f16", "bf16", "f32", "f64")
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    shape: Shape
    scale: float = 2  # roughly the greatest magnitude of a float
    exact: bool = True  # nothing was rounded on the way, so a step function of it is well defined

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def declaration(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Step:
    """`result = text`, or without a result a statement. Without text, the result is an input.

    The text is valid for any operands of the same types, which is what lets a model shrink.
    """

    result: Value | None
    text: str = ""
    operands: tuple[Value, ...] = ()

    def __str__(self) -> str:
        text = self.text.format(*(x.name for x in self.operands))
        return f"{self.result.name} = {text}" if self.result else text


@dataclass(frozen=True)
class Entry:
    name: str
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]

    def __str__(self) -> str:
        inputs = ", ".join(s.result.declaration for s in self.steps if s.result and not s.text)
        lines = [str(step) for step in self.steps if step.text]
        head = f"entry {self.name}({inputs})"
        if self.outputs:
            ports = (replace(x, name=f"y{i}").declaration for i, x in enumerate(self.outputs))
            head += f" -> ({', '.join(ports)})"
            lines.append("return " + ", ".join(x.name for x in self.outputs))
        return head + " {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"

    def pruned(self) -> Entry:
        live = set(self.outputs)
        kept = []
        for step in reversed(self.steps):
            if not step.result or step.result in live:
                live.update(step.operands)
                kept.append(step)
        return replace(self, steps=tuple(reversed(kept)))

    def spliced(self, at: int, *steps: Step) -> Entry:
        return replace(self, steps=(*self.steps[:at], *steps, *self.steps[at + 1 :])).pruned()

    def smaller(self) -> Iterator[Entry]:
        """Entries with one thing less: what follows a value, a result, or what precedes a value."""
        definitions = tuple(step for step in self.steps if step.result)
        for step in definitions:
            if step.result and step.operands and step.result not in self.outputs:
                yield Entry(self.name, definitions, (step.result,)).pruned()
        for i in range(len(self.outputs)):
            yield replace(self, outputs=self.outputs[:i] + self.outputs[i + 1 :]).pruned()
        for at, step in reversed(list(enumerate(self.steps))):
            if not step.result:
                yield self.spliced(at)
            elif step.operands:
                yield self.spliced(at, Step(step.result))


@dataclass(frozen=True)
class Model:
    """Its names all hold its seed, so that many models can share one source file."""

    seed: int
    states: tuple[Value, ...]
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        body = "".join(map(str, self.entries))
        return "".join(f"state {s.declaration}\n" for s in self.states if s.name in body) + body

    def smaller(self) -> list[Model]:
        """The models with one thing less, shortest first."""
        found = []
        for i, entry in enumerate(self.entries):
            before, after = self.entries[:i], self.entries[i + 1 :]
            if before or after:
                found += [replace(self, entries=before + after), replace(self, entries=(entry,))]
            found += [
                replace(self, entries=(*before, e, *after)) for e in entry.smaller() if e.steps
            ]
        return sorted(dict.fromkeys(found), key=lambda model: len(str(model)))
