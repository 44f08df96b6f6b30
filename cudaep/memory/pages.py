"""Buffers that grow behind fixed addresses, and can hold their first bytes in common."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cudaep.cancellation import uninterrupted
from cudaep.device.interface import Device, Stream
from cudaep.errors import insisting
from cudaep.memory.governor import Account, Lease, Role, Tier
from cudaep.memory.landlord import landlord_for
from cudaep.plan.sizes import round_up


@dataclass(eq=False)
class _Page:
    handle: int
    lease: Lease
    owners: set[int] = field(default_factory=set)  # the buffers that map it, all at one offset
    saved: NDArray[np.uint8] | None = None  # its contents, while it is evicted and mapped nowhere


class PagedBuffers:
    """`count` buffers, `span` bytes apart from `address` on. A page is leased once, however many buffers map it.

    Only `stream` may use them. Copies are queued there, and it is waited for before anything is unmapped.
    Pages that are evicted keep their contents on the host, since computing them again could give other bits.
    """

    def __init__(self, device: Device, account: Account, role: Role, stream: Stream, count: int, most: int) -> None:
        assert device.granule is not None
        self._device, self._account, self._role, self._stream = device, account, role, stream
        self._page_bytes = device.granule
        self._pages: list[dict[int, _Page]] = [{} for _ in range(count)]  # by offset
        self.span = round_up(most, self._page_bytes)
        self.address = device.reserve(count * self.span)
        self.lacking = 0
        if tenant := landlord_for(device).tenant_of(account):
            tenant.caches.append(self)

    def evict(self, nbytes: int) -> None:
        self._stream.wait()
        mapped = [(page, offset) for page, offset in self._offsets().items() if page.saved is None]
        for page, offset in mapped[: -(-nbytes // self._page_bytes)]:
            saved = np.empty(self._page_bytes, np.uint8)
            self._stream.download(saved.ctypes.data, self._at(min(page.owners), offset), self._page_bytes)
            self._stream.wait()
            page.saved = saved
            self.lacking += self._page_bytes
            with ExitStack() as steps:  # all of them, even if one fails
                steps.callback(self._release, page)
                for buffer in page.owners:
                    steps.callback(insisting(self._device.unmap), self._at(buffer, offset), self._page_bytes)

    def restore(self) -> None:
        for page, offset in self._offsets().items() if self.lacking else ():
            if page.saved is None:
                continue
            with ExitStack() as undo:
                page.handle, page.lease = self._create()
                undo.callback(self._release, page)
                for buffer in page.owners:
                    self._device.map_page(self._at(buffer, offset), page.handle)
                    undo.callback(self._device.unmap, self._at(buffer, offset), self._page_bytes)
                self._stream.upload(self._at(min(page.owners), offset), page.saved.ctypes.data, self._page_bytes)
                self._stream.wait()
                undo.pop_all()
            page.saved = None
            self.lacking -= self._page_bytes

    @uninterrupted()
    def make_writable(self, buffer: int, start: int, stop: int) -> int:
        """Give the buffer pages of its own for these bytes, keeping those before. Returns where the last page ends."""
        size = self._page_bytes
        for offset in range(start - start % size, stop, size):
            page = self._pages[buffer].get(offset)
            if page is None or len(page.owners) > 1:
                self._renew(buffer, offset)
                if page is not None and offset < start:
                    self._copy(buffer, min(page.owners), offset, start - offset)
        return round_up(stop, size)

    @uninterrupted()
    def share(self, target: int, source: int, nbytes: int) -> None:
        """Make the first `nbytes` of `target` those of `source`: whole pages by mapping them, the rest by a copy."""
        whole = nbytes - nbytes % self._page_bytes
        differing = [
            (offset, page)
            for offset, page in self._pages[source].items()
            if offset < whole and target not in page.owners
        ]
        self._drop(target, [offset for offset, _ in differing])
        for offset, page in differing:
            self._map(target, offset, page)
        if whole < nbytes:
            self.make_writable(target, whole, nbytes)
            self._copy(target, source, whole, nbytes - whole)

    def trim(self, buffer: int, nbytes: int) -> None:
        """Let go of the pages that lie past `nbytes`."""
        if past := [offset for offset in self._pages[buffer] if offset >= nbytes]:
            with uninterrupted():
                self._drop(buffer, past)

    def shared_bytes(self) -> int:
        """What it would cost more if no page were shared."""
        mapped = [page for pages in self._pages for page in pages.values()]
        return (len(mapped) - len(set(mapped))) * self._page_bytes

    @uninterrupted()
    @insisting
    def close(self) -> None:
        for buffer in range(len(self._pages)):
            self.trim(buffer, 0)
        if self.address:
            self._device.unreserve(self.address, len(self._pages) * self.span)
            self.address = 0

    def _offsets(self) -> dict[_Page, int]:
        return {page: offset for pages in self._pages for offset, page in pages.items()}

    def _create(self) -> tuple[int, Lease]:
        return self._account.acquire(Tier.DEVICE, self._role, self._page_bytes, self._device.create_page)

    def _at(self, buffer: int, offset: int) -> int:
        return self.address + buffer * self.span + offset

    def _copy(self, target: int, source: int, offset: int, nbytes: int) -> None:
        self._stream.copy(self._at(target, offset), self._at(source, offset), nbytes)

    def _renew(self, buffer: int, offset: int) -> None:
        page = _Page(*self._create())
        try:
            self._drop(buffer, [offset])
            self._map(buffer, offset, page)
        finally:
            self._release_if_unused(page)

    def _map(self, buffer: int, offset: int, page: _Page) -> None:
        self._device.map_page(self._at(buffer, offset), page.handle)
        self._pages[buffer][offset] = page
        page.owners.add(buffer)

    def _drop(self, buffer: int, offsets: list[int]) -> None:
        pages = self._pages[buffer]
        if mapped := [offset for offset in offsets if offset in pages]:
            self._stream.wait()
        for offset in mapped:
            if pages[offset].saved is None:
                self._device.unmap(self._at(buffer, offset), self._page_bytes)
            page = pages.pop(offset)
            page.owners.remove(buffer)
            self._release_if_unused(page)

    def _release_if_unused(self, page: _Page) -> None:
        if page.owners:
            return
        if page.saved is None:
            self._release(page)
        else:
            self.lacking -= self._page_bytes

    @insisting
    def _release(self, page: _Page) -> None:
        with page.lease:
            self._device.release_page(page.handle)
