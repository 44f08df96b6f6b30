"""The threads that compile kernels: first those that a call waits for, and behind them those that one may need."""

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future


class Compilers:
    """Work behind takes at most half of the cores. Threads end when there is no work for them."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[bytes]] = {}  # of the jobs that are queued or running
        self._urgent: OrderedDict[Hashable, Callable[[], bytes]] = OrderedDict()
        self._behind: OrderedDict[Hashable, Callable[[], bytes]] = OrderedDict()
        self._threads: set[threading.Thread] = set()

    def submit(self, jobs: Mapping[Hashable, Callable[[], bytes]], urgent: bool) -> tuple[list[Future[bytes]], int]:
        """Each job's future, and how many are new. One that was submitted before runs once, and may move ahead."""
        with self._lock:
            new = [name for name in jobs if name not in self._futures]
            for name in new:
                self._futures[name], self._behind[name] = Future(), jobs[name]
            for name in jobs if urgent else ():
                if name in self._behind:
                    self._urgent[name] = self._behind.pop(name)
            while len(self._threads) < min(len(self._futures), self._most_threads()):
                thread = threading.Thread(target=self._work, name="cudaep-compile", daemon=True)
                thread.start()
                self._threads.add(thread)
            return [self._futures[name] for name in jobs], len(new)

    def _most_threads(self) -> int:
        cores = len(os.sched_getaffinity(0))
        return cores if self._urgent else max(cores // 2, 1)

    def _work(self) -> None:
        while True:
            with self._lock:
                queue = self._urgent or self._behind
                if not queue or len(self._threads) > self._most_threads():
                    self._threads.discard(threading.current_thread())
                    return
                name, job = queue.popitem(last=False)
            try:
                outcome: bytes | BaseException = job()
            except BaseException as error:
                outcome = error
            with self._lock:
                future = self._futures.pop(name)
            if isinstance(outcome, bytes):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    def stop(self) -> None:
        """Drops the work behind, and waits for the rest: a compiler must not be running as its library is unloaded."""
        with self._lock:
            while self._behind:
                del self._futures[self._behind.popitem()[0]]
        self.wait()

    def wait(self) -> None:
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()


compilers = Compilers()
atexit.register(compilers.stop)
os.register_at_fork(after_in_child=compilers._reset)
