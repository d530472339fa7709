// Runs launches. `threads.h` comes before it. So many blocks are resident at once, and then the next take their places.
//
// With REAL_THREADS, every thread of those is a real one. Otherwise a block's threads take turns at each barrier, last
// first. Each block is then a real thread in a kernel's first launches, and in ever fewer of the later ones. In the others
// the blocks take turns too, since threads take far longer to start, and to meet, than a small kernel takes to run.

#include <pthread.h>
#include <sched.h>

struct Launch {
    void (*kernel)(void*, int, int, int);
    unsigned long long* times_launched;
    void* table;
    long long parameters[3], grid[2], block, is_cooperative;

    int resident() const { return grid[0] * grid[1] < RESIDENT_BLOCKS ? grid[0] * grid[1] : RESIDENT_BLOCKS; }
};

struct Block;

struct Thread : Place {
    Block* owner;
    Thread* next;  // in its block
    void* paused[5];
};

__thread Place* own_place;
static Thread& own_thread() { return *(Thread*)own_place; }

#ifdef REAL_THREADS
// Two in turn. With one, the sanitizer takes a thread that wakes late to have waited for the others' next arrival too.
struct Barrier {
    pthread_barrier_t halves[2];
    unsigned long long rounds[BLOCK] = {};
    void open(int threads) { for (auto& half : halves) pthread_barrier_init(&half, nullptr, threads); }
    void wait() { pthread_barrier_wait(&halves[rounds[own_place->thread.x]++ % 2]); }
};
#else
[[noreturn, gnu::noinline]] static void jump(void** paused) { __builtin_longjmp(paused, 1); }
[[noreturn]] static void resume(Thread* thread) { own_place = thread, jump(thread->paused); }
[[gnu::noinline]] static void pass_turn(Thread* thread) { if (!__builtin_setjmp(own_thread().paused)) resume(thread); }

struct Barrier {
    volatile unsigned threads, missing, round;
    void open(int count) { threads = missing = count, round = 0; }
    void wait() {
        const unsigned own_round = round;
        if (--missing == 0) missing = threads, ++round;
        do pass_turn(own_thread().next);
        while (round == own_round);
    }
};
#endif

struct Block {
    const Launch* launch;
    unsigned first, stride;  // of the numbers that it has, one after another
    Block *next, *previous;  // among those that take turns, and have not finished
    Thread threads[BLOCK], *waiting;  // for its block's turn
    Barrier barrier, warp_barriers[BLOCK / WARP];
    double shuffled[BLOCK];
    long long shared_words[48 * 1024 / 8];

    void open(const Launch& given, unsigned own_first, unsigned own_stride) {
        const unsigned count = given.block;
        launch = &given, first = own_first, stride = own_stride, next = previous = this, waiting = &threads[count - 1];
        barrier.open(count);
        for (Barrier& own : warp_barriers) own.open(WARP);
        for (unsigned k = 0; k < count; ++k) {
            const Index grid = {(unsigned)given.grid[0], (unsigned)given.grid[1]};
            (Place&)threads[k] = {{k, 0}, {}, {count, 1}, grid, shared_words, shuffled};
            threads[k].owner = this, threads[k].next = &threads[(k ? k : count) - 1];
        }
    }
};

void wait_for_block() { own_thread().owner->barrier.wait(); }
void wait_for_warp() { own_thread().owner->warp_barriers[own_place->thread.x / WARP].wait(); }

// The last block comes first.
static void run_own_thread() {
    const Block& block = *own_thread().owner;
    const Launch& launch = *block.launch;
    const long long* numbers = launch.parameters;
    for (long long number = launch.grid[0] * launch.grid[1] - 1 - block.first; number >= 0; number -= block.stride) {
        own_place->block = {unsigned(number % launch.grid[0]), unsigned(number / launch.grid[0])};
        launch.kernel(launch.table, numbers[0], numbers[1], numbers[2]);
        wait_for_block();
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
void let_other_blocks_run() { sched_yield(); }

static void run(const Launch& launch) {
    on_threads(launch.resident(), [&](int first) {
        Block block;
        block.open(launch, first, launch.resident());
        on_threads(launch.block, [&](int k) { own_place = &block.threads[k], run_own_thread(); });
    });
}
#else
void let_other_blocks_run() {
    Block* block = own_thread().owner;
    if (block->next == block) sched_yield();
    block->waiting = &own_thread();
    pass_turn(block->next->waiting);
}

// Once one thread is past its last barrier, the others have nothing left to do.
[[noreturn, gnu::noinline]] static void run_to_the_end(void** caller) {
    run_own_thread();
    Block* block = own_thread().owner;
    if (block->next == block) jump(caller);
    block->next->previous = block->previous, block->previous->next = block->next;
    resume(block->next->waiting);
}

static void start_threads(Block* blocks, int left, void** caller);

[[gnu::noinline]] static void start_below_a_stack(Block* blocks, int left, void** caller) {
    volatile char stack[STACK_BYTES];
    start_threads(blocks, left, caller);
    stack[0] = 0;  // never reached, but it keeps the array
}

// Each thread pauses here, and later runs in the space that is left before the next one's call. So none needs a system call.
[[gnu::noinline]] static void start_threads(Block* blocks, int left, void** caller) {
    if (left == 0) resume(blocks->waiting);
    const int size = blocks->launch->block;
    if (__builtin_setjmp(blocks[(left - 1) / size].threads[(left - 1) % size].paused)) run_to_the_end(caller);
    start_below_a_stack(blocks, left - 1, caller);
}

// On this thread: `count` of the `resident` blocks, from the `first`.
static void run_in_turns(const Launch& launch, int first, int count, int resident) {
    Block blocks[RESIDENT_BLOCKS];
    void* caller[5];
    for (int k = 0; k < count; ++k) blocks[k].open(launch, first + k, resident);
    for (int k = 0; k < count; ++k) blocks[k].next = &blocks[(k + 1) % count], blocks[k].next->previous = &blocks[k];
    if (!__builtin_setjmp(caller)) start_threads(blocks, count * launch.block, caller);
}

static void run(const Launch& launch) {
    const unsigned long long before = __atomic_fetch_add(launch.times_launched, 1, __ATOMIC_RELAXED);
    const int resident = launch.resident(), together = launch.is_cooperative ? resident : 1;
    if (before < FIRST_LAUNCHES || __builtin_popcountll(before) == 1)
        on_threads(resident, [&](int first) { run_in_turns(launch, first, 1, resident); });
    else
        run_in_turns(launch, 0, together, together);
}
#endif

extern "C" void emulate(const Launch* launches, int count, int times) {
    for (int time = 0; time < times; ++time)
        for (int k = 0; k < count; ++k) run(launches[k]);
}
