"""`ingot.compile`: a PyTorch module, by way of torch.export. PyTorch is imported when needed."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from . import _compiler
from ._files import StrPath, copy_build
from ._model import Model, load


class Compiled:
    """A module as a built program. It takes and gives tensors nested as the module's were.

    `model` is the instance that it runs, and `folder` its build, which lasts as long as this does.
    """

    def __init__(self, program: Any, model: Model, folder: Path) -> None:
        from torch.export.graph_signature import InputKind, OutputKind
        from torch.utils import _pytree

        from ._fixed import FixedCall

        signature = program.graph_signature
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        given = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        returned = [s.arg for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        self.model, self.folder = model, folder
        self._entry, self._pytree = model["run"], _pytree
        self._in_tree, self._out_tree = program.call_spec.in_spec, program.call_spec.out_spec
        self._keywords = self._in_tree.children()[1].context
        self._signature: inspect.Signature | None = None
        self._fixed = {i: arg.value for i, arg in enumerate(given) if hasattr(arg, "value")}
        self._places = [i for i in range(len(given)) if i not in self._fixed]
        self._names = [port.name for port in self._entry.inputs]
        if len(self._places) != len(self._names):
            raise ValueError("only the sizes of tensors can be dynamic, not integer arguments")
        varies = any(port.sizes for port in self._entry.outputs) or self._entry.dims
        self._fixed_call = None if varies else FixedCall(self._entry)

        # A none or a string has no port. The ports after the results are changed inputs.
        ports = iter(range(len(self._entry.outputs)))
        self._outputs: list[Callable[[list[Any]], Any]] = []
        for arg in returned:
            value = arg.value if hasattr(arg, "value") else values[arg.name]
            port = None if value is None or isinstance(value, str) else next(ports)
            self._outputs.append(_reader(None if hasattr(arg, "value") else port, value))
        self.changed_inputs = {  # the output that has the new value of each
            self._names.index(self._entry.outputs[i].name.removesuffix(".updated")): i
            for i in ports
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._signature and (kwargs or self._keywords):
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if kwargs.keys() == set(self._keywords):
            kwargs = {name: kwargs[name] for name in self._keywords}
        leaves, tree = self._pytree.tree_flatten((args, kwargs))
        if tree != self._in_tree:
            raise TypeError(f"the inputs must be nested as the examples were: {self._in_tree}")
        for place, value in self._fixed.items():
            if leaves[place] is not value and leaves[place] != value:
                raise ValueError(f"an input was compiled in as {value!r}, but is {leaves[place]!r}")
        return self._pytree.tree_unflatten(self.run_flat(leaves), self._out_tree)

    def run_flat(self, leaves: Sequence[Any]) -> list[Any]:
        """A call without the nesting, or its checks."""
        inputs = [leaves[place] for place in self._places]
        if self.model.target == "cuda":
            self.model._invoke("ingot_poll")
        if self._fixed_call and self._fixed_call.takes(inputs):
            outputs = self._fixed_call(inputs)
        else:
            outputs = list(self._entry.run(dict(zip(self._names, inputs, strict=True))).values())
        for place, port in self.changed_inputs.items():
            inputs[place].detach().copy_(outputs[port])
        return [read(outputs) for read in self._outputs]

    def save(self, folder: StrPath) -> None:
        """Copies the build: an executable, libraries and weights that need no Python."""
        copy_build(self.folder, Path(folder))


def _reader(port: int | None, example: Any) -> Callable[[list[Any]], Any]:
    """Takes a result from the outputs: a constant, a number, or a tensor like the example."""
    import torch

    if port is None:
        return lambda outputs: example
    if not isinstance(example, torch.Tensor):
        return lambda outputs: outputs[port].item()
    dtype, device = example.dtype, example.device

    def read(outputs: list[Any]) -> Any:
        x = outputs[port]
        x = x if isinstance(x, torch.Tensor) else torch.from_numpy(x).view(dtype)
        return x if x.device == device else x.to(device)

    return read


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Tracing and saving make so many objects that full collections would take a fifth of it."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def exported(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> Any:
    import torch

    # An export takes one tensor that is given twice for a sign that two inputs are always equal.
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(), (args, kwargs)
    )
    with torch.no_grad():
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


def _without(program: Any, missing: list[str]) -> Any:
    """Expresses the missing operators by others, and leaves the rest whole."""
    import torch

    table = torch.export.default_decompositions()
    for part in program.graph_module.modules():
        for op in {node.target for node in part.graph.nodes}:
            if isinstance(op, torch._ops.OpOverload) and str(op) not in missing:
                table.pop(op, None)
    return program.run_decompositions(table)


class Build:
    """An exported program that is being compiled, for the device that its inputs were on.

    The weights are read at once. If this is dropped unfinished, its files go with it.
    """

    def __init__(self, program: Any, flags: Sequence[str], name: str = "model") -> None:
        self._program, self._flags, self._name = program, flags, name
        self._start()

    def _start(self) -> None:
        self._steps = _steps(self._program, self._flags, self._name)
        next(self._steps)

    def finish(self) -> Compiled:
        try:
            return cast(Compiled, next(self._steps))
        except _compiler.CompileError as error:
            listed = str(error).partition("run_decompositions() may express")[2]
            if not listed:
                raise
            missing = re.findall(r"^    ([\w.]+)", listed, re.MULTILINE)
            try:
                self._program = _without(self._program, missing)
            except Exception as cause:
                raise error from cause
        self._start()
        return cast(Compiled, next(self._steps))


def _steps(program: Any, flags: Sequence[str], name: str) -> Iterator[Compiled | None]:
    """Pauses while the compiler runs, and then gives the result."""
    import torch

    from . import _archive

    values = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
    gpus = [x.device.index for x in values if isinstance(x, torch.Tensor) and x.is_cuda]
    scratch = Path(tempfile.mkdtemp(prefix="ingot-"))
    archive, folder = scratch / f"{name}.pt2", scratch / "build"
    try:
        _archive.write(program, archive)
        target = ["--target", "cuda" if gpus else "cpu"]
        with _compiler.running("build", archive, "-o", folder, *target, *flags):
            yield None
        archive.unlink()
        compiled = Compiled(program, load(folder, device=gpus[0] if gpus else 0), folder)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    weakref.finalize(compiled, _remove, scratch, os.getpid())
    yield compiled


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@uncollected()
def compile(
    module: Any,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dtype: Any = None,
    flags: Sequence[str] = (),
    name: str = "model",
) -> Compiled:
    """Compiles a torch.nn.Module, with its weights as they are now, or an ExportedProgram.

    `example_inputs` is a tensor, a tuple of arguments or a dictionary of named ones, and
    `dynamic_shapes` is torch.export's. `dtype` is `--dtype`, as a word or a torch.dtype, and
    `flags` are more of `ingot build`'s.
    """
    import torch

    words = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
    flags = [*flags, *(["--dtype", words.get(dtype, dtype)] if dtype else [])]
    if isinstance(module, torch.export.ExportedProgram):
        return Build(module, flags, name).finish()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"ingot.compile takes a torch.nn.Module, not {type(module).__name__}")
    if isinstance(example_inputs, Mapping):
        example_inputs, example_kwargs = (), {**example_inputs, **(example_kwargs or {})}
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    signature = inspect.signature(module.forward)
    bound = signature.bind(*args, **(example_kwargs or {}))
    program = exported(module, bound.args, bound.kwargs, dynamic_shapes)
    compiled = Build(program, flags, name).finish()
    compiled._signature = signature
    return compiled
