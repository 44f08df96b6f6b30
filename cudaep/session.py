"""`Session`: a model, loaded and ready to run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cudaep.cancellation import cancellable
from cudaep.options import Options
from cudaep.runtime import process
from cudaep.runtime.handle import Handle
from cudaep.runtime.meanwhile import starting
from cudaep.runtime.recipe import Recipe

if TYPE_CHECKING:
    from cudaep.graph.model import TensorInfo
    from cudaep.graph.read import GraphLike
    from cudaep.observe.metrics import Metrics
    from cudaep.runtime.engine import Engine


class Session(Handle["Engine"]):
    """Any thread may call it; calls take turns. docs/api.md lists the options."""

    inputs: tuple["TensorInfo", ...]
    outputs: tuple["TensorInfo", ...]
    _engine: "Engine"

    def __init__(self, graph: "GraphLike", **options: Any) -> None:
        checked = Options.of(options)
        process.claim()
        with ExitStack() as undo:
            with cancellable(checked.cancel):
                with starting(checked.device):
                    from cudaep.graph.read import open_model
                    from cudaep.runtime.engine import Engine

                    self._source = open_model(graph, checked.data_folder, checked.initializers)
                    undo.callback(self._source.close)
                engine = Engine(self._source, checked)
                undo.callback(engine.close)
            super().__init__("session", engine, undo.pop_all(), Recipe(graph, self._source, options))
        self.inputs, self.outputs = self._source.model.inputs, self._source.model.outputs

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """The outputs, or those named in `outputs`, by name.

        They are NumPy arrays, unless an input or an array of `out` is on the device. Device arrays are ready on
        return, or, with `stream`, are ready for that stream's next work, and the host does not wait.
        """
        return self._run(inputs, outputs, out, stream)

    def warm_up(self, example_inputs: Mapping[str, Any]) -> None:
        """Run once, so that the next call with such inputs is a replay, and no other size waits for a compile."""
        with self._turn():
            self._awake().run(example_inputs, None, None, None, warming=True)

    def synchronize(self) -> None:
        """Wait for calls made with `stream`, and raise if one of them met a bad index."""
        with self._turn():
            self._open().wait()

    def metrics(self) -> "Metrics":
        with self._turn():
            return self._engine.metrics()

    def explain(self) -> str:
        """The steps of the latest plan, what each fuses, and why anything is not captured."""
        with self._turn():
            return self._open().explain()

    def model_changed(self) -> bool:
        """Whether the model's files may differ from what this session loaded."""
        return self._source.changed()
