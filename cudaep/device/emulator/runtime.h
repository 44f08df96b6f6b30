// What a kernel's library and runtime.cpp know of each other.
#pragma once

#define CUDAEP_EXPORT extern "C" __attribute__((visibility("default")))

constexpr unsigned cudaep_exchange_bytes = 64;  // the most that one lane hands to its warp at a time

struct CudaepIndex { unsigned x; };

// The thread that is running.
struct CudaepThread {
    CudaepIndex thread_index, block_index, block_size, grid_size;
    unsigned char* dynamic_shared;
    bool waited_for_inputs;  // by any thread of the launch
};

struct CudaepKernel {
    void (*run)(const long long* arguments);
    unsigned parameters;
    char *shared_begin, *shared_end;
};

CUDAEP_EXPORT CudaepThread cudaep_thread;
CUDAEP_EXPORT long long cudaep_nanoseconds();
CUDAEP_EXPORT void cudaep_sync_block();
CUDAEP_EXPORT void cudaep_sync_warp();
// A thread sleeps until another wakes those that sleep on the same address.
CUDAEP_EXPORT void cudaep_sleep(const void* address);
CUDAEP_EXPORT void cudaep_wake(const void* address);
// An exchange has two halves: the lane writes its element of the warp's array, and then waits for the others.
CUDAEP_EXPORT void* cudaep_exchange_array();
CUDAEP_EXPORT void cudaep_exchange(unsigned bytes);
CUDAEP_EXPORT __attribute__((noreturn)) void cudaep_fail(const char* what, const char* file, unsigned line);
