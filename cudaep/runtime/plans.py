"""Finding the plan for a call's shapes, and making one only where no guards pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter

from cudaep.dtypes import Array, DType
from cudaep.errors import InputError
from cudaep.graph.model import Model
from cudaep.ir.fold import NeedsHostValues
from cudaep.plan.plan import Plan
from cudaep.runtime.feeds import Feed, FeedReader
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.planner import Example, Planner
from cudaep.runtime.recent import Recent
from cudaep.runtime.stored_plans import StoredPlans

CACHED_PLANS = 32
CACHED_SHAPES = 256

_shape_and_type = attrgetter("shape", "dtype")


class PlanCache(Recent[Linked, Hashable]):
    """The latest plans, each with its pattern: what a call must share with it before its guards are asked."""

    def __init__(self) -> None:
        super().__init__(CACHED_PLANS)

    def shaped(
        self,
        pattern: Hashable,
        symbols: list[int],
        inputs: list[tuple[tuple[int, ...], DType]],
        make: Callable[[], Linked],
    ) -> Shaped:
        for linked, its_pattern in reversed(self.entries.items()):
            if its_pattern == pattern and (shaped := linked.shaped(symbols, inputs)):
                break
        else:
            linked = make()
            shaped = linked.shaped(symbols, inputs)
            assert shaped is not None, "a plan's guards hold for the shapes that made it"
        self.put(linked, pattern)
        return shaped


class Plans:
    def __init__(
        self, model: Model, planner: Planner, stored: StoredPlans, reader: FeedReader, link: Callable[[Plan], Linked]
    ) -> None:
        self._model, self._planner, self._stored, self._reader, self._link = model, planner, stored, reader, link
        self.host_inputs: list[int] = []  # those whose contents decide shapes
        self._plans = PlanCache()
        self._shapes: Recent[Hashable, Shaped] = Recent(CACHED_SHAPES)

    def begin(self) -> Shaped | None:
        """Refuses a model that cannot run. Makes the plan for nominal shapes, unless those do not suit it."""
        if not (nominal := self._stored.recall("nominal", self._planner.try_out)):
            return None
        examples, plan = nominal
        self.host_inputs = [index for index, example in enumerate(examples) if example.contents is not None]
        self._plans.put(self._link(plan), self._planner.pattern(examples)[0])
        return self._shape(examples)

    @property
    def linked(self) -> list[Linked]:
        return list(self._plans.entries)

    def find(self, feeds: Sequence[Feed], to_host: Callable[[Feed], Array], updates: Mapping[int, int]) -> Shaped:
        """`updates` has, by input, the output that is bound to its memory."""
        signature: Hashable = tuple(map(_shape_and_type, feeds))
        if updates:
            signature = signature, *updates.items()
        contents = {}
        if self.host_inputs:
            self._reader.check(feeds)
            contents = {index: to_host(feeds[index]) for index in self.host_inputs}
            signature = signature, *(array.tobytes() for array in contents.values())
        found = self._shapes.get(signature)
        if found is not None:
            return found
        self._reader.check(feeds)
        examples = [Example(feed.shape, contents.get(index), updates.get(index)) for index, feed in enumerate(feeds)]
        try:
            return self._shapes.put(signature, self._shape(examples))
        except InputError as error:
            raise self._reader.blame(feeds, error) from None
        except NeedsHostValues as request:
            self.host_inputs += [i for i, info in enumerate(self._model.inputs) if info.name in request.names]
        return self.find(feeds, to_host, updates)

    def _shape(self, examples: list[Example]) -> Shaped:
        pattern, symbols = self._planner.pattern(examples)
        inputs = [
            (example.shape, info.dtype)
            for example, info in zip(examples, self._model.inputs, strict=True)
            if info.dtype is not None
        ]
        return self._plans.shaped(pattern, symbols, inputs, lambda: self._link(self._stored.plan(examples)))

    def clear(self) -> None:
        self._plans.entries.clear()
        self._shapes.entries.clear()
