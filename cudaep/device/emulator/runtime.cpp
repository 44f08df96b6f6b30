// Runs a kernel's grid on the calling thread: one block at a time, with its threads as fibers.
//
// A fiber runs one thread after another until one of them has to wait, so a kernel without barriers or shuffles
// never switches. The thread that was released last runs first, so one warp gets as far ahead of the others as the
// barriers allow. The caller runs one launch at a time.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include "runtime.h"

CudaepThread cudaep_thread;

long long cudaep_nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

namespace {

constexpr unsigned max_threads = 1024, lanes = 32;
constexpr size_t stack_bytes = 512 << 10, shared_capacity = 1 << 20, guard_bytes = 64 << 10;
constexpr int poison = 0xff;
constexpr int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

struct Fiber {
    jmp_buf start, resume;
    bool exists;
    unsigned thread;
    const void* sleeps_on;
};

template <unsigned size> struct Barrier {
    unsigned live, waiting;
    Fiber* fibers[size];
};

struct Warp {
    Barrier<lanes> barrier;
    unsigned exchange_bytes;  // 0 while the lanes wait in __syncwarp
    unsigned turn;            // two arrays take turns, as a fast lane writes the next while a slow one still reads
    alignas(64) char arrays[2][lanes * cudaep_exchange_bytes];
};

// Counts through 0 to size - 1, in an order where each of any two is as likely to come first.
struct Order {
    unsigned size, flip, position;

    void shuffle(unsigned new_size, unsigned random) {
        size = new_size, position = 0;
        flip = size > 1 ? random & ~0u >> __builtin_clz(size - 1) : 0;
    }
    unsigned next() {
        while ((position ^ flip) >= size) ++position;
        return position++ ^ flip;
    }
};

const CudaepKernel* kernel;
const long long* arguments;
Fiber fibers[max_threads], *current, *ready[max_threads];
unsigned fibers_used, ready_count, unstarted;
Order thread_order;
Barrier<max_threads> block;
Warp warps[max_threads / lanes];
unsigned char* shared_end;

jmp_buf block_done, launch_failed;
char failure[512];
pthread_t launcher;
struct sigaction outer_actions[NSIG];

[[noreturn]] void fail(const char* what) {
    snprintf(failure, sizeof failure, "%s, in thread %u of block %u", what, cudaep_thread.thread_index.x,
             cudaep_thread.block_index.x);
    _longjmp(launch_failed, 1);
}

void on_fault(int number, siginfo_t* info, void*) {
    if (!pthread_equal(pthread_self(), launcher)) {
        sigaction(number, &outer_actions[number], nullptr);  // the fault repeats, and reaches its own handler
        return;
    }
    if (number == SIGFPE || number == SIGILL) fail(strsignal(number));
    char what[128];
    snprintf(what, sizeof what, "illegal access at %p, which is out of bounds, freed or unmapped", info->si_addr);
    fail(what);
}

char* allocate_between_guards(size_t bytes) {
    void* start = mmap(nullptr, bytes + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED || mprotect(static_cast<char*>(start) + guard_bytes, bytes, PROT_READ | PROT_WRITE)) {
        fail("the host is out of memory");
    }
    return static_cast<char*>(start) + guard_bytes;
}

Warp& own_warp() { return warps[cudaep_thread.thread_index.x / lanes]; }

template <unsigned size> void release(Barrier<size>& barrier) {
    memcpy(ready + ready_count, barrier.fibers, barrier.waiting * sizeof(Fiber*));
    ready_count += barrier.waiting;
    barrier.waiting = 0;
}

void release_warp(Warp& warp) {
    if (warp.exchange_bytes) {
        if (warp.barrier.live < lanes) fail("a shuffle or other warp exchange lacks some of its 32 lanes");
        warp.turn ^= 1;
    }
    release(warp.barrier);
}

void run_threads();

[[noreturn]] void switch_away() {
    if (ready_count) {
        current = ready[--ready_count];
        cudaep_thread.thread_index.x = current->thread;
        _longjmp(current->resume, 1);
    }
    if (!unstarted) {
        if (block.live) fail("deadlock: threads wait at different barriers or shuffles");
        _longjmp(block_done, 1);
    }
    current = &fibers[fibers_used++];
    current->sleeps_on = nullptr;
    if (current->exists) _longjmp(current->start, 1);
    // A context costs a system call on each switch, so it only serves to get onto a new stack.
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = allocate_between_guards(stack_bytes);
    context.uc_stack.ss_size = stack_bytes - fibers_used % 64 * 320;  // staggered, so as not to share cache sets
    makecontext(&context, run_threads, 0);
    setcontext(&context);
    fail("a fiber could not be started");
}

void run_threads() {
    current->exists = true;
    _setjmp(current->start);
    while (unstarted) {
        --unstarted;
        cudaep_thread.thread_index.x = current->thread = thread_order.next();
        kernel->run(arguments);
        // As on the GPU, nobody waits for a thread that has exited.
        Warp& warp = own_warp();
        if (--warp.barrier.live == warp.barrier.waiting && warp.barrier.waiting) release_warp(warp);
        if (--block.live == block.waiting) release(block);
        if (ready_count) break;
    }
    switch_away();
}

void suspend() {
    if (!_setjmp(current->resume)) switch_away();
}

void run_block(unsigned threads, size_t shared_bytes, unsigned random) {
    memset(shared_end - shared_bytes, poison, shared_bytes);
    memset(kernel->shared_begin, poison, kernel->shared_end - kernel->shared_begin);
    for (unsigned first = 0; first < threads; first += lanes) {
        Barrier<lanes>& barrier = warps[first / lanes].barrier;
        barrier.live = threads - first < lanes ? threads - first : lanes;
        barrier.waiting = 0;
    }
    block.live = unstarted = threads;
    block.waiting = ready_count = fibers_used = 0;
    thread_order.shuffle(threads, random);
    if (!_setjmp(block_done)) switch_away();
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, unsigned long long seed) {
    const auto random = [&] { return unsigned((seed = seed * 6364136223846793005 + 1442695040888963407) >> 32); };
    cudaep_thread = {{0}, {0}, {threads}, {blocks}, nullptr, false};
    if (shared_bytes > shared_capacity) fail("too much shared memory");
    if (!shared_end) {
        shared_end = reinterpret_cast<unsigned char*>(allocate_between_guards(shared_capacity)) + shared_capacity;
    }
    shared_bytes = (shared_bytes + 15) / 16 * 16;
    cudaep_thread.dynamic_shared = shared_end - shared_bytes;
    Order block_order;
    block_order.shuffle(blocks, random());
    for (unsigned i = 0; i < blocks; ++i) {
        cudaep_thread.block_index.x = block_order.next();
        run_block(threads, shared_bytes, random());
    }
}

}  // namespace

void cudaep_sync_block() {
    block.fibers[block.waiting++] = current;
    if (block.waiting == block.live) release(block);
    suspend();
}

void cudaep_sleep(const void* address) {
    current->sleeps_on = address;
    suspend();
}

void cudaep_wake(const void* address) {
    for (Fiber* fiber = fibers; fiber < fibers + fibers_used; ++fiber)
        if (fiber->sleeps_on == address) fiber->sleeps_on = nullptr, ready[ready_count++] = fiber;
}

void* cudaep_exchange_array() { return own_warp().arrays[own_warp().turn]; }

void cudaep_exchange(unsigned bytes) {
    Warp& warp = own_warp();
    if (warp.barrier.waiting && warp.exchange_bytes != bytes) fail("the lanes of a warp wait in different operations");
    warp.exchange_bytes = bytes;
    warp.barrier.fibers[warp.barrier.waiting++] = current;
    if (warp.barrier.waiting == warp.barrier.live) release_warp(warp);
    suspend();
}

void cudaep_sync_warp() { cudaep_exchange(0); }

void cudaep_fail(const char* what, const char* file, unsigned line) {
    const char* slash = strrchr(file, '/');
    char placed[256];
    snprintf(placed, sizeof placed, "%s at %s:%u", what, slash ? slash + 1 : file, line);
    fail(placed);
}

// Returns what went wrong, or null.
CUDAEP_EXPORT const char* cudaep_launch(const CudaepKernel* launched, const long long* values, unsigned count,
                                        unsigned blocks, unsigned threads, unsigned shared_bytes, bool overlaps,
                                        unsigned long long seed) {
    if (count != launched->parameters) {
        snprintf(failure, sizeof failure, "it has %u parameters, and got %u arguments", launched->parameters, count);
        return failure;
    }
    kernel = launched, arguments = values, launcher = pthread_self(), failure[0] = 0;

    // The handler has a stack of its own, since the fault may be a fiber's stack that overflowed.
    static char fault_stack[128 << 10];
    stack_t stack = {}, outer_stack;
    stack.ss_sp = fault_stack, stack.ss_size = sizeof fault_stack;
    sigaltstack(&stack, &outer_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : faults) sigaction(number, &action, &outer_actions[number]);

    if (!_setjmp(launch_failed)) run_grid(blocks, threads, shared_bytes, seed);

    for (int number : faults) sigaction(number, &outer_actions[number], nullptr);
    sigaltstack(&outer_stack, nullptr);
    if (failure[0]) return failure;
    if (overlaps && !cudaep_thread.waited_for_inputs) {
        return "it may overlap the previous step, but never called wait_for_inputs()";
    }
    return nullptr;
}
