"""`Session`: a model, loaded and ready to run."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from cudaep.cancellation import cancellable
from cudaep.device import open_device
from cudaep.errors import Error
from cudaep.graph.model import TensorInfo
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.runtime import process
from cudaep.runtime.meanwhile import meanwhile

if TYPE_CHECKING:
    from cudaep.graph.read import GraphLike
    from cudaep.runtime.engine import Engine


class Session:
    """Any thread may call it; calls take turns. docs/api.md lists the options."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(self, graph: "GraphLike", **options: Any) -> None:
        checked = Options.of(options)
        process.claim()
        with ExitStack() as undo:
            with cancellable(checked.cancel):
                with meanwhile(open_device, checked.device):
                    # These imports take about as long as creating a context.
                    from cudaep.graph.read import open_model
                    from cudaep.runtime.engine import Engine

                    self._source = open_model(graph, checked.data_folder, checked.initializers)
                    undo.callback(self._source.close)
                self._engine = Engine(self._source.model, checked)
                undo.callback(self._engine.close)
            self._finalizer = weakref.finalize(self, process.release, undo.pop_all())
        self._finalizer.atexit = False  # other threads and exit handlers may still be running it
        self._closed = False
        self.inputs, self.outputs = self._source.model.inputs, self._source.model.outputs
        self._lock = threading.Lock()

    def _turn(self) -> "threading.Lock":
        if process.forked:
            process.refuse_if_forked()  # before the lock, which a thread of the parent may have held
        return self._lock

    def _open(self) -> "Engine":
        if self._closed:
            raise Error("the session is closed. Open a new one.")
        return self._engine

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
        with self._turn():
            return self._open().run(inputs, outputs, out, stream, False)

    def warm_up(self, example_inputs: Mapping[str, Any]) -> None:
        """Run once, and capture, so that the next call with such inputs is already a replay."""
        with self._turn():
            self._open().run(example_inputs, None, None, None, warming=True)

    def synchronize(self) -> None:
        """Wait for calls made with `stream`, and raise if one of them met a bad index."""
        with self._turn():
            self._open().wait()

    def metrics(self) -> Metrics:
        with self._turn():
            return self._engine.metrics()

    def explain(self) -> str:
        """The steps of the latest plan, what each fuses, and why anything is not captured."""
        with self._turn():
            return self._open().explain()

    def model_changed(self) -> bool:
        """Whether the model's files may differ from what this session loaded."""
        return self._source.changed()

    def close(self) -> None:
        """Give back all device memory. Arrays that were returned stay valid."""
        if not process.forked:
            with self._lock:
                self._closed = True
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
