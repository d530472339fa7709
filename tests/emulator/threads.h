// Runs a launch. So many blocks are resident at once, each on a real thread, and then the next take their places.
//
// With REAL_THREADS, each thread of a block is a real one too. Otherwise those take turns at every barrier, last first,
// which is a hundred times quicker.

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>

struct Launch {
    void (*kernel)(void*, int, int, int, int);
    void* table;
    long long parameters[4], grid[2], block, resident;
};

struct Index { unsigned x, y; };
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

#ifdef REAL_THREADS
// Two in turn. With one, the sanitizer takes a thread that wakes late to have waited for the others' next arrival too.
struct Barrier {
    pthread_barrier_t halves[2];
    unsigned long long rounds[BLOCK] = {};
    void open(int threads) { for (auto& half : halves) pthread_barrier_init(&half, nullptr, threads); }
    void wait() { pthread_barrier_wait(&halves[rounds[threadIdx.x]++ % 2]); }
};
#else
static void pass_turn();

struct Barrier {
    volatile unsigned threads, arrivals;
    void open(int count) { threads = count, arrivals = 0; }
    void wait() {
        const unsigned round = arrivals++ / threads;
        do pass_turn();
        while (arrivals / threads == round);
    }
};
#endif

struct Block {
    const Launch* launch;
    unsigned first;
    Barrier barrier, warp_barriers[BLOCK / WARP];
    double shuffled[BLOCK];
    long long words[48 * 1024 / 8];
};

static thread_local Block* own_block;

static void run_thread(Block* block, unsigned thread) {
    const Launch& launch = *block->launch;
    own_block = block, threadIdx = {thread, 0}, blockDim = {(unsigned)launch.block, 1};
    gridDim = {(unsigned)launch.grid[0], (unsigned)launch.grid[1]};
    for (unsigned number = block->first; number < gridDim.x * gridDim.y; number += launch.resident) {
        blockIdx = {number % gridDim.x, number / gridDim.x};
        const long long* numbers = launch.parameters;
        launch.kernel(launch.table, numbers[0], numbers[1], numbers[2], numbers[3]);
        block->barrier.wait();
    }
}

// Calls `task` with each number below `count`, all at once.
template <class Task> static void on_threads(int count, Task task) {
    struct Worker { pthread_t handle; Task* task; int number; } workers[count];
    const auto work = [](void* worker) -> void* { return (*((Worker*)worker)->task)(((Worker*)worker)->number), nullptr; };
    for (int k = 1; k < count; ++k) workers[k] = {0, &task, k}, pthread_create(&workers[k].handle, nullptr, work, &workers[k]);
    task(0);
    for (int k = 1; k < count; ++k) pthread_join(workers[k].handle, nullptr);
}

#ifdef REAL_THREADS
static void run_block(Block* block) {
    on_threads(block->launch->block, [=](int thread) { run_thread(block, thread); });
}
#else
static thread_local jmp_buf scheduler, paused[BLOCK];
static thread_local bool is_finished[BLOCK];

static void pass_turn() {
    const unsigned thread = threadIdx.x;
    if (!_setjmp(paused[thread])) _longjmp(scheduler, 1);
    threadIdx.x = thread;
}

static void run_in_turns(int thread) {
    run_thread(own_block, thread);
    is_finished[thread] = true;
    _longjmp(scheduler, 1);
}

static void run_block(Block* block) {
    const int count = block->launch->block, stack_bytes = 1 << 19;
    char stacks[BLOCK][stack_bytes];
    own_block = block;
    for (volatile int thread = count - 1; thread >= 0; --thread) {
        ucontext_t start;
        getcontext(&start);
        start.uc_stack = {stacks[thread], 0, stack_bytes}, is_finished[thread] = false;
        makecontext(&start, (void (*)())run_in_turns, 1, thread);
        if (!_setjmp(scheduler)) setcontext(&start);
    }
    for (volatile bool is_running = true; is_running;) {
        is_running = false;
        for (volatile int thread = count - 1; thread >= 0; --thread)
            if (!is_finished[thread] && (is_running = true) && !_setjmp(scheduler)) _longjmp(paused[thread], 1);
    }
}
#endif

extern "C" void emulate(const Launch* launch) {
    on_threads(launch->resident, [=](int first) {
        Block block;
        block.launch = launch, block.first = first;
        block.barrier.open(launch->block);
        for (Barrier& barrier : block.warp_barriers) barrier.open(WARP);
        run_block(&block);
    });
}
