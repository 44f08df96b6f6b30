"""For operators that expand into other nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep.graph.model import Node, Stored
from cudaep.ops.registry import OWN_DOMAIN
from cudaep.plan.sizes import LARGEST


class Writer:
    """Writes nodes of opset 11, whose axes are attributes, that help to define `node`."""

    def __init__(self, node: Node, scope: str) -> None:
        self.nodes: list[Node] = []
        self._node, self._scope = node, f"{scope}\0{node.op}"

    def add(self, op: str, *inputs: str, to: Sequence[str] = (), domain: str = "", **attributes: Any) -> str:
        outputs = tuple(to) or (f"{self._scope}\0{len(self.nodes)}",)
        node = self._node
        self.nodes.append(Node(node.name, op, domain, 11, inputs, outputs, attributes, node.within or node))
        return outputs[0]

    def add_own(self, op: str, *inputs: str, outputs: int = 1, **attributes: Any) -> list[str]:
        names = [f"{self._scope} {op}\0{op.lower()} of {self._node.name}" + "'" * index for index in range(outputs)]
        self.add(op, *inputs, to=names, domain=OWN_DOMAIN, **attributes)
        return names

    def constant(self, value: object) -> str:
        return self.add("Constant", value=Stored.of(np.array(value)))

    def reversed(self, x: str, axis: int) -> str:
        return self.add("Slice", x, *(self.constant([number]) for number in (-1, -LARGEST, axis, -1)))
