"""Trace a torch module on one frame, and query the resulting graph of ATen operators.

The graph records what the modules compute, not how they are nested or which classes they have, so
timm's networks, imported ones and users' own modules are all handled alike.
"""

import operator
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

aten = torch.ops.aten

# Operators that select or rearrange elements without changing their values.
LAYOUT_OPERATORS = frozenset(
    {
        *(aten.reshape, aten.squeeze, aten.unsqueeze, aten.expand),
        *(aten.permute, aten.transpose, aten.t),
        *(aten.select, aten.slice, aten.split, aten.split_with_sizes, aten.unbind),
        *(aten.cat, aten.stack, operator.getitem),
    }
)
_COPY_OPERATORS = (aten.clone, aten.alias, aten.detach, aten._to_copy)


class UnsupportedGraphError(Exception):
    """The int8 kernels cannot run a module. The message names the layer and the reason."""

    @classmethod
    def from_node(cls, node: Node, reason: str) -> "UnsupportedGraphError":
        """Name the innermost module that contains `node`. `reason` is the sentence's predicate."""
        module_stack = list(node.meta.get("nn_module_stack", {}).values())
        path, class_name = module_stack[-1] if module_stack else ("", "")
        if not (path := path.removeprefix("owner.")):  # MethodModule's attribute is not the user's
            return cls(f"the top-level module {reason}")
        return cls(f"layer {path} ({class_name.rpartition('.')[2]}) {reason}")


def get_operator(node: Node) -> Any:
    """Return the operator without its overload: `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target)


def get_input(node: Node) -> Node:
    """Return the node's first tensor argument."""
    return node.all_input_nodes[0]


class TracedModule:
    """A module's operators for a batch of one frame, in topological order.

    In-place operators are functionalized, and copies (dropout among them) are removed.
    """

    def __init__(self, module: nn.Module, frame_shape: tuple[int, ...]) -> None:
        frame = torch.zeros(1, *frame_shape)
        with torch.no_grad():
            try:
                exported = torch.export.export(module, (frame,)).run_decompositions({})
            except RuntimeError as error:  # the base class of torch.export's errors
                cause = str(error).strip().partition("\n")[0]
                raise UnsupportedGraphError(f"torch.export cannot trace it ({cause})") from error
            self._root = exported.module(check_guards=False)
            interpreter = Interpreter(self._root, garbage_collect_values=False)
            interpreter.run(frame)
        # Each node's result for a frame of zeros: a shape, or the value of a constant.
        self.values: dict[Node, Any] = {
            node: value.detach() if isinstance(value, Tensor) else value
            for node, value in interpreter.env.items()
        }
        graph = self._root.graph
        (self.frame,) = graph.find_nodes(op="placeholder")
        self._variables = {self.frame}
        for node in graph.nodes:
            if get_operator(node) in (aten.view, aten._unsafe_view):
                node.target = aten.reshape.default  # a view needs the copy that is removed below
            if self._is_copy(node):
                node.replace_all_uses_with(get_input(node))
            elif not self._variables.isdisjoint(node.all_input_nodes):
                self._variables.add(node)
        self.output = get_input(graph.output_node())
        self.nodes = self.list_ancestors(self.output, {self.frame})

    def is_constant(self, node: Node) -> bool:
        return node not in self._variables

    def list_ancestors(self, node: Node, boundary: Container[Node]) -> list[Node]:
        """List `node` and the non-constant nodes that compute it from `boundary`, in order."""
        required, ancestors = {node}, []
        for candidate in reversed(self._root.graph.nodes):
            if candidate in required and candidate in self._variables and candidate not in boundary:
                ancestors.append(candidate)
                required.update(candidate.all_input_nodes)
        return ancestors[::-1]

    def find_only_consumer(self, node: Node, *operators: Any) -> Node | None:
        """Return the consumer of `node` if it is the only one and applies one of `operators`."""
        consumers = [user for user in node.users if user in self.nodes]
        if len(consumers) == 1 and node is not self.output:
            return consumers[0] if get_operator(consumers[0]) in operators else None
        return None

    def get_arguments(self, node: Node) -> dict[str, Any]:
        """Return the arguments by their ATen names, with defaults, and constants as tensors."""
        normalized = node.normalized_arguments(self._root, normalize_to_only_use_kwargs=True)
        assert normalized is not None
        return dict(
            map_arg(normalized.kwargs, lambda n: self.values[n] if self.is_constant(n) else n)
        )

    def get_parameters(self, node: Node) -> dict[str, Any]:
        """Return the arguments of a weight layer, of which only the first may be non-constant."""
        if not all(map(self.is_constant, node.all_input_nodes[1:])):
            raise UnsupportedGraphError.from_node(node, "has weights that depend on the frame")
        return self.get_arguments(node)

    def evaluate(self, node: Node, inputs: Mapping[Node, Any]) -> Any:
        """Compute `node` from other values of the nodes in `inputs`, which must determine it."""
        results = dict(inputs)

        def get_value(argument: Node) -> Any:
            return self.values[argument] if self.is_constant(argument) else results[argument]

        for step in self.list_ancestors(node, inputs):
            assert callable(step.target)
            args, kwargs = map_arg((step.args, step.kwargs), get_value)
            results[step] = step.target(*args, **kwargs)
        return results[node]

    def skip_reshapes(self, node: Node) -> Node:
        """Return the earliest ancestor that has the same rows as `node`, in the same order."""
        while get_operator(node) in LAYOUT_OPERATORS and len(node.all_input_nodes) == 1:
            source, value = self.values[get_input(node)], self.values[node]
            if not isinstance(source, Tensor) or source.shape[-1:] != value.shape[-1:]:
                break
            indices = torch.arange(source.numel())
            moved = self.evaluate(node, {get_input(node): indices.view(source.shape)})
            if not torch.equal(moved.flatten(), indices):
                break
            node = get_input(node)
        return node

    def _is_copy(self, node: Node) -> bool:
        is_candidate = get_operator(node) in _COPY_OPERATORS
        return is_candidate and self.values[node].dtype == self.values[get_input(node)].dtype
