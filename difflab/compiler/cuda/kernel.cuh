// What every kernel starts with. The compiler is given WARP and BLOCK, the threads in a warp and at most in a block.
// Before this text, a kernel defines its name KERNEL, its number of SLOTS, and whether it HAS_TIME_INSIDE.
// After it, it defines `run_substep`.
//
// A row is one environment, or a warp's worth of them as lanes. The blocks that have one blockIdx.y share a row.

typedef bool u1;
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INLINE static __device__ __forceinline__

#ifdef __CUDACC__
template <class T> INLINE T load_relaxed(const T* place) { return *(const volatile T*)place; }
template <class T> INLINE void store_relaxed(T* place, T value) { *(volatile T*)place = value; }

INLINE u32 add_and_release(u32* place, u32 term) {
    u32 before;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(place), "r"(term) : "memory");
    return before;
}

INLINE u32 load_and_acquire(const u32* place) {
    u32 value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(place) : "memory");
    return value;
}

// In a graph, a kernel may start before the one before has ended. Once that has, this lets the next start in its turn.
INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// After a plain cast, each access and atomic sum would have to find out in which memory the address lies.
template <class T> INLINE T* global(i64 address) { return (T*)__cvta_global_to_generic(address); }

__shared__ i64 shared_words[WARP + 1 + SLOTS];
#endif

// The layout of `arguments.py`. After it come the slots, and a barrier's counter for each blockIdx.y.
struct Run {
    u64 stop;  // the earliest: the substeps taken before it, from bit 33; its task, from bit 16; and the task's code
    u64 printed;  // words
    i64 taken;  // substeps, by the graphs that have been replayed
    i64 length, first_substep, direction, rows, slot_count;
    i64 stacks, stack_words;  // the memory of all threads' stacks, and the words in each stack
    i64 log, log_words;  // for what is printed
};

// One argument of a task. It is zero in a substep that does not leave the remainder, unless that is -1.
struct Slot {
    i64 base, by_row, by_substep, by_step, by_parity;
    i32 divisor, remainder;
};

#define PARTIAL_SUMS ((f64*)shared_words)
#define IS_STOPPED shared_words[WARP]
#define ARGUMENTS (shared_words + WARP + 1)

INLINE u32 thread_in_row() { return blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u32 threads_in_row() { return gridDim.x * blockDim.x; }

// Arithmetic

template <class To, class From> INLINE To bits_as(From value) {
    union { From from; To to; } both;
    both.from = value;
    return both.to;
}

template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }

// A division may have been lifted out of the branch that tests its divisor, so none may trap.
template <class T> INLINE T divide(T x, T y) { return y == 0 ? x : y < 0 && y == (T)-1 ? (T)(0 - (u64)x) : x / y; }
template <class T> INLINE T remainder_of(T x, T y) { return y == 0 || (y < 0 && y == (T)-1) ? 0 : x % y; }

template <class T> INLINE T floor_divide(T x, T y) {
    const T rest = remainder_of(x, y);
    return divide(x, y) - (rest != 0 && (rest < 0) != (y < 0));
}

// Removes and returns the last digit of a number in a mixed base. A division in 64 bits is slow.
INLINE u32 take_digit(u64& number, u32 base) {
    const u64 quotient = number >> 32 ? number / base : (u32)number / base;
    const u32 digit = (u32)number - (u32)quotient * base;
    number = quotient;
    return digit;
}

// What several threads change

template <class T> INLINE T atomic_add(T* place, T term) { return atomicAdd(global<T>((i64)place), term); }
INLINE i64 atomic_add(i64* place, i64 term) { return atomicAdd(global<u64>((i64)place), (u64)term); }

// A stage writes only 32-bit integers.
INLINE i32 atomic_min(i32* place, i32 value) { return atomicMin(place, value); }
INLINE i32 atomic_max(i32* place, i32 value) { return atomicMax(place, value); }
INLINE i32 atomic_and(i32* place, i32 value) { return atomicAnd(place, value); }
INLINE i32 atomic_or(i32* place, i32 value) { return atomicOr(place, value); }
INLINE i32 atomic_xor(i32* place, i32 value) { return atomicXor(place, value); }

// For so many places side by side.
template <class T, int COUNT> struct Terms { T each[COUNT]; };

template <class T, int COUNT> INLINE void add_terms(T* place, const Terms<T, COUNT>& terms) {
    const T* each = terms.each;
    int first = 0;
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 4 && COUNT == 4)
        if ((u64)place % 16 == 0) {
            atomicAdd(global<float4>((i64)place), make_float4(each[0], each[1], each[2], each[3]));
            return;
        }
    if constexpr (sizeof(T) == 4 && COUNT >= 2)
        if ((u64)place % 8 == 0) {
            atomicAdd(global<float2>((i64)place), make_float2(each[0], each[1]));
            first = 2;
        }
#endif
    for (int k = 0; k < COUNT; ++k)
        if (k >= first && each[k] != 0) atomic_add(place + k, each[k]);
}

// Where neighbouring threads add to one place, the first gets all their terms. Returns whether this thread is a first.
template <class T, int COUNT> INLINE bool gather_terms(T* place, Terms<T, COUNT>& terms) {
    const u32 active = __activemask(), lane = threadIdx.x % WARP;
    const bool follows = __shfl_up_sync(active, (u64)place, 1) == (u64)place && (active << 1 >> lane & 1);
    const int followers = __ffs(~(__ballot_sync(active, follows) >> lane >> 1)) - 1;
    for (int distance = 1; __any_sync(active, followers >= distance); distance *= 2)
        for (T& term : terms.each) {
            const T other = __shfl_down_sync(active, term, distance);
            if (followers >= distance) term += other;
        }
    return !follows;
}

// Atomic sums to one place take turns. Only a large scene makes so many that it pays to gather them.
template <class T, int COUNT> INLINE void add_shared(T* place, Terms<T, COUNT> terms) {
    const bool is_large = !HAS_TIME_INSIDE && gridDim.x * gridDim.y * blockDim.x > 128 * BLOCK;
    if (!is_large || gather_terms(place, terms)) add_terms(place, terms);
}

// One thread's part of a sum whose place is the same for all.
template <class T> struct Sum {
    T* place;
    T total;
};

// Every thread of the block must call this.
template <class T> INLINE void add_by_block(Sum<T> sum) {
    T total = sum.total;
    for (int distance = WARP / 2; distance > 0; distance /= 2) total += __shfl_down_sync(0xffffffffu, total, distance);
    if (blockDim.x > WARP) {
        if (threadIdx.x % WARP == 0) PARTIAL_SUMS[threadIdx.x / WARP] = total;
        __syncthreads();
        for (u32 warp = 1; threadIdx.x == 0 && warp < blockDim.x / WARP; ++warp) total += (T)PARTIAL_SUMS[warp];
        __syncthreads();
    }
    if (threadIdx.x == 0 && total != 0) atomic_add(sum.place, total);  // a place never reached may not exist
}

// What the adjoint of a loop pushes. The threads' words are interleaved, so that a warp's accesses coalesce.
struct Stack {
    u32* words;
    u64 stride;
    u32 capacity, top;

    __device__ Stack(const Run* run, int number) : capacity(run->stack_words), top(0) {
        stride = (u64)gridDim.y * threads_in_row();
        words = global<u32>(run->stacks) + number * stride * capacity + blockIdx.y * threads_in_row() + thread_in_row();
    }

    template <class T> __device__ bool push(T value) {
        if (top + 2 > capacity) return false;
        union { T value; u32 parts[2]; } both = {};
        both.value = value;
        words[top++ * stride] = both.parts[0];
        if (sizeof(T) == 8) words[top++ * stride] = both.parts[1];
        return true;
    }

    template <class T> __device__ T pop() {
        union { T value; u32 parts[2]; } both;
        if (sizeof(T) == 8) both.parts[1] = words[--top * stride];
        both.parts[0] = words[--top * stride];
        return both.value;
    }
};

// Code that prints has one thread. What does not fit is only counted.
INLINE void print_words(Run* run, const i64* words, int count) {
    for (int k = 0; k < count && run->printed + count <= (u64)run->log_words; ++k)
        global<i64>(run->log)[run->printed + k] = words[k];
    run->printed += count;
}

// Between tasks

// Ends every task. Without it, NVRTC 13.0 lets lanes return one by one, and yet keeps addresses in registers that their
// warp shares.
INLINE void wait_for_lanes() { __syncwarp(); }

// Where a kernel is.
struct Moment {
    Run* run;
    int first_slot;  // the kernel's, within its schedule
    i64 row, taken;
};

// Once the last arguments have been used, put the next ones in shared memory. Returns whether to go on.
INLINE bool load_arguments(const Moment& at, int first, int count) {
    const Slot* slots = (const Slot*)(at.run + 1) + at.first_slot + first;
    const u32 substep = at.run->first_substep + at.run->direction * at.taken;
    const bool looks_late = !HAS_TIME_INSIDE && at.first_slot == 0;  // the kernel before is another substep's
    __syncthreads();
    u64 stop = threadIdx.x == 0 && !looks_late ? load_relaxed(&at.run->stop) : 0;
    for (int k = threadIdx.x; k < count; k += blockDim.x) {
        const Slot slot = slots[k];
        const u32 step = substep / slot.divisor;
        const bool is_due = slot.remainder < 0 || substep - step * slot.divisor == (u32)slot.remainder;
        const i64 in_time = slot.by_substep * substep + slot.by_step * step + slot.by_parity * (substep & 1);
        ARGUMENTS[k] = is_due ? slot.base + slot.by_row * at.row + in_time : 0;
    }
    if (!HAS_TIME_INSIDE) wait_for_last_kernel();
    if (threadIdx.x == 0 && looks_late) stop = load_relaxed(&at.run->stop);
    if (threadIdx.x == 0) IS_STOPPED = (u64)at.taken > stop >> 33;
    __syncthreads();
    return !IS_STOPPED;
}

// Tasks count from 1 here.
INLINE void report(const Moment& at, const i64& task, int code) {
    if (code != 0) atomicMin(&at.run->stop, (u64)at.taken << 33 | (u64)(task - 1) << 16 | code);
}

// For all the threads of a row. If those are several blocks, the launch must be cooperative.
INLINE void barrier(Run* run) {
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {  // the terms add up to the top bit, which flips when the last block arrives
        u32* counter = (u32*)((Slot*)(run + 1) + run->slot_count) + blockIdx.y;
        const u32 before = add_and_release(counter, blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1);
        while (((load_and_acquire(counter) ^ before) & 0x80000000u) == 0) {}
    }
    __syncthreads();
}

// From the address of some flags, and their number.
INLINE bool is_any_set(const i64* arguments) {
    bool is_set = false;
    for (int lane = 0; lane < arguments[1]; ++lane) is_set |= global<i32>(arguments[0])[lane] != 0;
    return is_set;
}

INLINE bool run_substep(const Moment& at);

// Runs `count` substeps of every row, from `offset` after those that have been taken.
extern "C" __global__ void __launch_bounds__(BLOCK)
KERNEL(Run* run, int first_slot, int offset, int count) {
    const i64 first = run->taken + offset, end = minimum(first + count, run->length);
    for (i64 row = blockIdx.y; row < run->rows; row += gridDim.y)
        for (i64 taken = first; taken < end && run_substep({run, first_slot, row, taken}); ++taken) {}
    wait_for_last_kernel();  // even if it had nothing to do, it must not end first
}

// Ends a graph of `count` substeps.
extern "C" __global__ void advance(Run* run, int, int, int count) { run->taken += count; }
