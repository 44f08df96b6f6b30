"""Which kernels are loaded: those that a program or a graph holds, and the most recently loaded."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from cudaep.device.cuda.context import Context
from cudaep.device.cuda.function import Function, unload
from cudaep.kernels.cache import KernelCache
from cudaep.kernels.nvrtc import cache_for
from cudaep.plan.steps import Kernel

RECENT_FUNCTIONS = 2048
UNLOADED_AT_ONCE = 256  # unloading waits for the whole GPU, so it has to be rare


class Loader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: weakref.WeakValueDictionary[Kernel, Function] = weakref.WeakValueDictionary()
        self._recent: deque[Function] = deque(maxlen=RECENT_FUNCTIONS)
        self._retired: list[int] = []
        self._lock = threading.Lock()

    @functools.cached_property
    def _cache(self) -> KernelCache:
        return cache_for(self._context.traits.arch)

    def uncompiled(self, kernels: Iterable[Kernel]) -> set[Kernel]:
        return set(self._cache.absent(kernel for kernel in set(kernels) if kernel not in self._loaded))

    def compile_behind(self, kernels: Iterable[Kernel]) -> int:
        return self._cache.build_behind(kernel for kernel in kernels if kernel not in self._loaded)

    def load(self, kernels: Iterable[Kernel]) -> tuple[dict[Kernel, Function], int]:
        """Each kernel's function, and how many had to be compiled."""
        wanted = dict.fromkeys(kernels)
        functions = {kernel: found for kernel in wanted if (found := self._loaded.get(kernel)) is not None}
        missing = [kernel for kernel in wanted if kernel not in functions]
        if not missing:
            return functions, 0
        cubins, compiled = self._cache.build(missing)
        with self._lock:
            if len(self._retired) >= UNLOADED_AT_ONCE:
                unload(self._context, self._retired)
            for kernel, cubin in zip(missing, cubins, strict=True):
                function = self._loaded.get(kernel)  # another thread may have been faster
                if function is None:
                    function = self._loaded[kernel] = Function(self._context, kernel.name, cubin, self._retired)
                    self._recent.append(function)
                functions[kernel] = function
        return functions, compiled
