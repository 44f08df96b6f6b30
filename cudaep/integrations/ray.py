"""A batch predictor for Ray Data, and a deployment for Ray Serve that serves several models from one GPU."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import cudaep
from cudaep.dtypes import Array
from cudaep.errors import InputError, OptionError, OutOfMemoryError
from cudaep.graph.read import GraphLike
from cudaep.runtime.conversion import converted


class Predictor:
    """For `Dataset.map_batches`. The columns that are named like the model's inputs feed it, and outputs join them."""

    def __init__(self, graph: GraphLike, outputs: Sequence[str] | None = None, **options: Any) -> None:
        self.session = cudaep.Session(graph, **{"progress": False, **options})
        self._outputs = outputs

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {}
        for info in self.session.inputs:
            if info.name not in batch:
                raise InputError(f"no column is named like the input {info.name!r}. The columns are {list(batch)}.")
            column = batch[info.name]
            inputs[info.name] = converted(column.tolist() if column.dtype.hasobject else column, info)
        outputs = self.session.run(inputs, self._outputs)
        rows = len(next(iter(batch.values())))
        for name, array in outputs.items():
            if np.shape(array)[:1] != (rows,):
                raise InputError(
                    f"output {name!r} has shape {list(np.shape(array))}, and so is no column of {rows} rows. "
                    "Name the others in outputs."
                )
        return {**batch, **outputs}


class _UnknownModel(InputError):
    pass


@serve.deployment(ray_actor_options={"num_gpus": 1})
class Models:
    """Each replica holds all of `models` under one `memory_limit`. Those that are idle give way to those in use."""

    def __init__(self, models: Mapping[str, GraphLike], memory_limit: int | str | None = None, **options: Any) -> None:
        if not isinstance(models, Mapping) or not models:
            raise OptionError("models must be a dict with at least one model, by the name to serve it under.")
        cudaep.set_memory_limit(memory_limit, options.get("device"))
        self._sessions = {}
        for name, graph in models.items():
            self._sessions[name] = session = cudaep.Session(graph, **{"progress": False, **options})
            session.name = name

    async def run(
        self, model: str, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        if model not in self._sessions:
            raise _UnknownModel(f"there is no model {model!r}. The models are {list(self._sessions)}.")
        return await asyncio.to_thread(self._sessions[model].run, inputs, outputs)

    async def metrics(self) -> dict[str, Any]:
        return await asyncio.to_thread(cudaep.metrics)

    async def __call__(self, request: Request) -> Response:
        """POST /<model>, with a JSON object of nested lists by input name. The answer is one by output name."""
        if request.method != "POST":
            return JSONResponse({"error": "use POST."}, 405, {"Allow": "POST"})
        model = request.scope["path"].removeprefix(request.scope["root_path"]).strip("/")
        try:
            inputs = await request.json()
        except (ValueError, RecursionError) as error:
            return JSONResponse({"error": f"the body is not JSON: {error}."}, 400)
        try:
            outputs = await self.run(model, inputs)
        except (InputError, OutOfMemoryError) as error:
            status = 404 if isinstance(error, _UnknownModel) else 400 if isinstance(error, InputError) else 413
            return JSONResponse({"error": str(error)}, status)
        # JSONResponse would refuse NaN and infinities.
        return Response(json.dumps(outputs, default=np.ndarray.tolist), media_type="application/json")
