"""Device memory, plain and virtual, and page-locked host memory."""

from cuda.bindings cimport cydriver
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from cudaep.device.cuda.context cimport Context


cdef class Memory:
    """It keeps no record of what it hands out. In a forked child, giving back does nothing."""

    cdef Context context
    cdef cydriver.CUmemAllocationProp properties
    cdef readonly object granule

    def __init__(self, Context context not None):
        cdef size_t granule = 0
        self.context = context
        memset(&self.properties, 0, sizeof(self.properties))
        self.properties.type = cydriver.CU_MEM_ALLOCATION_TYPE_PINNED
        self.properties.location.type = cydriver.CU_MEM_LOCATION_TYPE_DEVICE
        self.properties.location.id = context.ordinal
        if context.attribute(cydriver.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
            with nogil:
                previous = context.enter()
                status = cydriver.cuMemGetAllocationGranularity(
                    &granule, &self.properties, cydriver.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
                )
                context.finish(previous, status, "tell the unit of mapping")
            self.granule = granule

    def memory_info(self):
        cdef size_t free = 0
        cdef size_t total = 0
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuMemGetInfo(&free, &total), "measure free memory")
        return free, total

    def allocate(self, size_t nbytes):
        cdef cydriver.CUdeviceptr address = 0
        cdef bytes text = b"allocate %d bytes" % nbytes
        cdef const char* action = text
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuMemAlloc(&address, nbytes), action)
        return address

    def free(self, uintptr_t address):
        if self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.context.finish(previous, cydriver.cuMemFree(address), "free memory")

    def reserve(self, size_t nbytes):
        cdef cydriver.CUdeviceptr address = 0
        cdef size_t alignment = self.granule or 0
        with nogil:
            previous = self.context.enter()
            self.context.finish(
                previous, cydriver.cuMemAddressReserve(&address, nbytes, alignment, 0, 0), "reserve addresses"
            )
        return address

    def unreserve(self, uintptr_t address, size_t nbytes):
        if self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.context.finish(previous, cydriver.cuMemAddressFree(address, nbytes), "give back addresses")

    cdef cydriver.CUresult attach(
        self, uintptr_t address, size_t nbytes, cydriver.CUmemGenericAllocationHandle memory
    ) noexcept nogil:
        cdef cydriver.CUmemAccessDesc access
        access.location = self.properties.location
        access.flags = cydriver.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        status = cydriver.cuMemMap(address, nbytes, 0, memory, 0)
        if status == cydriver.CUDA_SUCCESS:
            status = cydriver.cuMemSetAccess(address, nbytes, &access, 1)
            if status != cydriver.CUDA_SUCCESS:
                cydriver.cuMemUnmap(address, nbytes)
        return status

    def map(self, uintptr_t address, size_t nbytes):
        cdef cydriver.CUmemGenericAllocationHandle memory = 0
        cdef bytes text = b"map %d bytes" % nbytes
        cdef const char* action = text
        with nogil:
            previous = self.context.enter()
            status = cydriver.cuMemCreate(&memory, nbytes, &self.properties, 0)
            if status == cydriver.CUDA_SUCCESS:
                status = self.attach(address, nbytes, memory)
                cydriver.cuMemRelease(memory)  # the mapping holds a reference of its own
            self.context.finish(previous, status, action)

    def create_page(self):
        cdef cydriver.CUmemGenericAllocationHandle page = 0
        cdef size_t nbytes = self.granule
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuMemCreate(&page, nbytes, &self.properties, 0), "create a page")
        return page

    def map_page(self, uintptr_t address, cydriver.CUmemGenericAllocationHandle page):
        cdef size_t nbytes = self.granule
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, self.attach(address, nbytes, page), "map a page")

    def release_page(self, cydriver.CUmemGenericAllocationHandle page):
        if self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.context.finish(previous, cydriver.cuMemRelease(page), "release a page")

    def unmap(self, uintptr_t address, size_t nbytes):
        if self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.context.finish(previous, cydriver.cuMemUnmap(address, nbytes), "unmap memory")

    def pin(self, uintptr_t address, size_t nbytes):
        cdef cydriver.CUdeviceptr reached = 0
        cdef unsigned flags = <unsigned>cydriver.CU_MEMHOSTREGISTER_PORTABLE | cydriver.CU_MEMHOSTREGISTER_DEVICEMAP
        cdef bytes text = b"page-lock %d bytes of host memory" % nbytes
        cdef const char* action = text
        with nogil:
            previous = self.context.enter()
            status = cydriver.cuMemHostRegister(<void*>address, nbytes, flags)
            if status == cydriver.CUDA_SUCCESS:
                status = cydriver.cuMemHostGetDevicePointer(&reached, <void*>address, 0)
                if status != cydriver.CUDA_SUCCESS:
                    cydriver.cuMemHostUnregister(<void*>address)
            self.context.finish(previous, status, action)
        return reached

    def unpin(self, uintptr_t address):
        if self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.context.finish(previous, cydriver.cuMemHostUnregister(<void*>address), "unlock host memory")
