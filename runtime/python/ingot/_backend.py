"""`torch.compile(module, backend="ingot")`.

Dynamo hands over a graph whose inputs include the weights. It is exported and built at its first
call with each set of shapes, with the weights and floats built in while they stay the same.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import traceback

from . import _export, _results, _watch
from ._compiler import CompileError
from ._fork import ForkLock

MAX_SHAPES = 16  # programs of one graph
MAX_REBUILDS = 2  # for changed weights; after that they are passed in at each call
MAX_DOUBTS = 8  # likewise, for calls in a row at which weights had to be compared

TRAINING = "Ingot only infers: call eval(), and run under torch.no_grad() or torch.inference_mode()"


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """A function of the call's arguments, of which only some tensors are left to be given."""

    def __init__(
        self, run: Callable[..., Any], args: Sequence[Any], weights: list[int], given: list[int]
    ) -> None:
        super().__init__()
        self.run, self.weights, self.given = run, weights, given
        self.numbers = [None if isinstance(x, torch.Tensor) else x for x in args]
        for i in weights:
            self.register_buffer(f"w{i}", args[i].detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        args: list[Any] = list(self.numbers)
        for i, tensor in zip(self.given, tensors, strict=True):
            args[i] = tensor
        for i in self.weights:
            args[i] = getattr(self, f"w{i}")
        return self.run(args)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Stands where the backward pass would be, so that training cannot go on without it."""

    @staticmethod
    def forward(context: Any, _source: torch.Tensor, result: list[torch.Tensor]) -> Any:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(TRAINING)


def _apart(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Examples that share no memory, since the inputs of later calls need not."""
    first = {x.untyped_storage(): i for i, x in enumerate(tensors)}
    return tuple(
        x.detach() if first[x.untyped_storage()] == i else x.new_empty_strided(x.shape, x.stride())
        for i, x in enumerate(tensors)
    )


class _Graph:
    """Dynamo's graph as a function of all its tensors.

    Under some settings, such as Inductor's freezing, it holds weights instead of taking them.
    Those follow its arguments.
    """

    def __init__(self, module: Any) -> None:
        attributes = [node.target for node in module.graph.find_nodes(op="get_attr")]
        names = {
            *(name for name in attributes if torch.is_tensor(operator.attrgetter(name)(module))),
            *(name for name, _ in module.named_parameters(remove_duplicate=False)),
            *(name for name, _ in module.named_buffers(remove_duplicate=False)),
        }
        self.module = module
        self.getters = {name: operator.attrgetter(name) for name in sorted(names)}

    def held(self) -> tuple[torch.Tensor, ...]:
        return tuple([get(self.module) for get in self.getters.values()])

    def __call__(self, *args: Any) -> Any:
        count = len(args) - len(self.getters)
        held = dict(zip(self.getters, args[count:], strict=True))
        return torch.func.functional_call(self.module, held, args[:count], tie_weights=False)


class _Program:
    """The graph at one set of shapes. The compiler works on it until `finish`."""

    def __init__(self, graph: _Graph, args: Sequence[Any], weights: list[int], flags: list[str]):
        tensors = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
        self.weights, self.default_device = weights, torch.get_default_device()
        self.given = sorted({*tensors} - {*weights})
        if len({args[i].device for i in tensors}) > 1:
            raise NotImplementedError("its inputs are on several devices")

        def run(args: list[Any]) -> Any:
            outputs, self.views = _results.divide(args, graph(*args))
            return tuple(outputs) or 0  # an export needs a result

        with torch.no_grad(), traceback.preserve_node_meta():
            traceback.set_stack_trace(["Dynamo"])  # or the export walks the stack for every node
            examples = _apart([args[i] for i in self.given])
            program = torch.export.export(_Bound(run, args, weights, self.given), examples)
        self.build = _export.Build(program, flags)
        self.watch = _watch.Watch([args[i] for i in weights])

    def finish(self) -> None:
        self.compiled = self.build.finish()
        del self.build  # which holds the weights
        self.changed = [self.given[i] for i in self.compiled.changed_inputs]

    def accepts(self, args: Sequence[Any]) -> bool:
        """Each input is read as it was before the call, so none may overlap one that changes."""
        if not self.changed:
            return True
        storages = [x.untyped_storage() for x in args if isinstance(x, torch.Tensor)]
        return all(storages.count(args[i].untyped_storage()) == 1 for i in self.changed)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        outputs = self.compiled.run_flat([args[i] for i in self.given])
        return _results.join(args, outputs, self.views)


class _Runner:
    def __init__(self, graph: Any, examples: Sequence[Any], flags: list[str], freeze: bool) -> None:
        nodes = list(graph.graph.nodes)
        self.graph, self.flags = _Graph(graph), flags
        count, examples = len(examples), [*examples, *self.graph.held()]
        self.static = [i for i, x in enumerate(examples) if i >= count or _is_weight(x)]
        self.varying = [i for i in range(count) if not _is_weight(examples[i])]
        self.floats: dict[int, str | None] = {  # the value while it has had only one
            i: examples[i].item().hex()
            for i, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if _is_float(node)
        }
        self.device = next((x.device for x in examples if torch.is_tensor(x) and x.is_cuda), "cpu")
        self.learns = any(getattr(_example(node), "grad_fn", None) for node in nodes)
        self.learners = [i for i, x in enumerate(nodes[-1].args[0]) if _wants_gradient(x)]
        self.grad_modes = [n.args[0] for n in nodes if n.target is torch._C._set_grad_enabled]
        self.programs: dict[tuple[Any, ...], _Program] = {}
        self.begun: dict[tuple[Any, ...], _Program] = {}  # at most one, until the first call
        self.rebuilds = 0 if freeze else MAX_REBUILDS + 1
        self.refused = False
        self.said = False
        self.lock = ForkLock()

    @_export.uncollected()
    def begin(self, examples: Sequence[Any]) -> None:
        """Lets the compiler run while Dynamo makes its guards.

        Whatever fails here will fail again at the first call, which reports it.
        """
        if all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in examples):
            with contextlib.suppress(Exception), torch._guards.tracing(None):
                args = self._with_floats([*examples, *self.graph.held()])
                program = _Program(self.graph, args, self._fixed(args), self.flags)
                self.begun[self._key(args)] = program

    def __call__(self, *given: Any) -> Any:
        args: Sequence[Any] = given + self.graph.held()
        with self.lock.current:
            args = self._with_floats(args) if self.floats else args
            program = None if self.refused else self._program_for(args)
        if program is None or not program.accepts(args):
            self._say("it changes inputs that share memory")
            return self.graph.module(*given)
        results = program(args)
        for i in self.learners:
            with torch.enable_grad():
                results[i] = _NoGradient.apply(torch.empty(0, requires_grad=True), [results[i]])
        if self.grad_modes:
            torch.set_grad_enabled(self.grad_modes[-1])
        return results

    def _with_floats(self, given: Sequence[Any]) -> list[Any]:
        """Dynamo passes a float as a tensor on the host, of which the graph takes the `item()`."""
        args = list(given)
        for i, first in self.floats.items():
            value = args[i].item()
            if value.hex() == first:
                args[i] = np.float64(value)
            else:
                self.floats[i] = None
                args[i] = torch.full((), value, dtype=torch.float64, device=self.device)
        return args

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            (x.shape, x.stride()) if isinstance(x, torch.Tensor) else x
            for x in map(args.__getitem__, self.varying)
        )

    def _fixed(self, args: Sequence[Any]) -> list[int]:
        """The weights that may be built in."""
        fixed = self.static if self.rebuilds <= MAX_REBUILDS else []
        return [i for i in fixed if _watch.mark(args[i])]

    def _program_for(self, args: Sequence[Any]) -> _Program | None:
        key = self._key(args)
        if program := self.programs.get(key):
            if program.watch.doubts == MAX_DOUBTS:
                self.rebuilds = MAX_REBUILDS
            elif program.watch.holds([args[i] for i in program.weights]):
                return program
            self.rebuilds += 1
            self.programs.clear()
        if len(self.programs) == MAX_SHAPES:
            self._say(f"it is called with over {MAX_SHAPES} shapes; ingot.compile lets sizes vary")
            return None
        try:
            self.programs[key] = self._build(args)
        except Exception as error:
            if "Ingot only infers" in str(error) and self.learns:
                raise RuntimeError(TRAINING) from error
            self.refused = True
            self._say(_reason(error))
        return self.programs.get(key)

    @_export.uncollected()
    def _build(self, args: Sequence[Any]) -> _Program:
        """What the graph itself changes has to stay PyTorch's: first the buffers, then all."""
        fixed = self._fixed(args)
        parameters = [i for i in fixed if isinstance(args[i], torch.nn.Parameter)]
        for weights in (fixed, parameters, []):
            program = self._started(args, weights)
            program.finish()
            if not program.compiled.model.states:
                return program
        raise NotImplementedError("it changes a constant")

    def _started(self, args: Sequence[Any], weights: list[int]) -> _Program:
        """Dynamo hides the caller's default device while a program is begun."""
        begun, self.begun = self.begun.get(self._key(args)), {}
        if (
            begun
            and (begun.weights, begun.default_device) == (weights, torch.get_default_device())
            and begun.watch.holds([args[i] for i in weights])
        ):
            return begun
        return _Program(self.graph, args, weights, self.flags)

    def _say(self, reason: str) -> None:
        if not self.said and reason not in _reasons:
            _reasons.add(reason)
            warnings.warn(f"Ingot leaves a graph to PyTorch: {reason}", stacklevel=2)
        self.said = True


_reasons: set[str] = set()


def _reason(error: Exception) -> str:
    if isinstance(error, CompileError | NotImplementedError):
        return str(error).partition("error: ")[2] or str(error)
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]


def _example(node: Any) -> Any:
    """What Dynamo saw a node give."""
    return getattr(node, "meta", {}).get("example_value")


def _wants_gradient(node: Any) -> bool:
    return bool(getattr(_example(node), "requires_grad", False))


def _is_weight(x: Any) -> bool:
    return isinstance(x, torch.nn.Parameter) or bool(getattr(x, "_dynamo_static_input_type", None))


def _is_float(node: Any) -> bool:
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    only_read = all(user.target == "item" for user in node.users)
    return wrapped and only_read and _example(node).dtype == torch.float64


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """The options are `flags`, for `ingot build`, and `freeze=False` to pass the weights in.

    Every `mode` gives the same: a program is always a CUDA graph.
    """
    del mode
    options = dict(options or {})
    flags, freeze = list(options.pop("flags", ())), options.pop("freeze", True)
    if options:
        raise TypeError(f"the backend's options are 'flags' and 'freeze', not {list(options)}")
    runner = _Runner(graph, examples, flags, freeze)
    runner.begin(examples)
    return runner.__call__
