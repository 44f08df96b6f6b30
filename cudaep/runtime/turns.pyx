"""How each call enters a session or a generator."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from time import monotonic

from cudaep.runtime import process


@cython.auto_pickle(False)
cdef class Turns:
    cdef public object _engine, _lock, _tenant
    cdef public bint _closed
    cdef object note_call, acquire, release, repeat

    def _take_turns(self, engine, lock, tenant):
        self._engine, self._lock, self._tenant = engine, lock, tenant
        self.note_call, self.acquire, self.release = tenant.landlord.note_call, lock.acquire, lock.release
        self.repeat = getattr(engine, "repeat", None)

    cpdef _turn(self):
        if process.forked:
            process.refuse_if_forked()  # before the lock, which a thread of the parent may have held
        self.note_call(self._tenant)
        return self._lock

    cpdef _awake(self):
        tenant = self._tenant
        tenant.thread, tenant.used, tenant.callee = <unsigned long>PyThread_get_thread_ident(), monotonic(), None
        if tenant.flagged or self._closed:
            self._open()._holder.wake()
        return self._engine

    def _run(self, inputs, outputs, out, stream):
        Turns._turn(self)
        self.acquire()
        try:
            engine = Turns._awake(self)
            if out is not None and stream is None and (repeated := self.repeat(inputs, outputs, out)) is not None:
                return repeated
            return engine.run(inputs, outputs, out, stream, False)
        finally:
            self.release()
