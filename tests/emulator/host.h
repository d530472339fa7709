// What CUDA gives a kernel, for g++. Atomics are relaxed, as on a GPU, so ThreadSanitizer sees only real barriers.
// `threads.h` comes before it.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads)
#define threadIdx own_place->thread
#define blockIdx own_place->block
#define blockDim own_place->block_size
#define gridDim own_place->grid_size
#define shared_words own_place->shared_words
#define __syncthreads wait_for_block

// Threads here never run in step unless they have asked to, as a GPU's need not either.
static unsigned __activemask() { return 1u << threadIdx.x % WARP; }
static unsigned __ballot_sync(unsigned own, bool vote) { return vote ? own : 0; }
static bool __any_sync(unsigned, bool vote) { return vote; }
template <class T> static T __shfl_up_sync(unsigned, T value, int) { return value; }
static int __ffs(int x) { return __builtin_ffs(x); }
static void wait_for_last_kernel() {}
static void __syncwarp() {}  // or the sanitizer would miss the races within a warp

template <class T> static T __shfl_down_sync(unsigned, T value, int distance) {
    own_place->shuffled[threadIdx.x] = value;
    wait_for_warp();
    if (threadIdx.x % WARP + distance < WARP) value = own_place->shuffled[threadIdx.x + distance];
    wait_for_warp();
    return value;
}

// A GPU cannot read a number that is not aligned.
template <class T> static T* global(long long address) {
    if (address % sizeof(T)) __builtin_trap();
    return (T*)address;
}

template <class T> static T load_relaxed(const T* place) {
    T value;
    __atomic_load(place, &value, __ATOMIC_RELAXED);
    return value;
}

template <class T> static void store_relaxed(T* place, T value) { __atomic_store(place, &value, __ATOMIC_RELAXED); }
static unsigned add_and_release(unsigned* place, unsigned term) { return __atomic_fetch_add(place, term, __ATOMIC_RELEASE); }

static unsigned load_and_acquire(const unsigned* place) {
    let_other_blocks_run();
    return __atomic_load_n(place, __ATOMIC_ACQUIRE);
}

template <class T, class Change> static inline T change_atomically(T* place, Change change) {
    T old = load_relaxed(place), changed;
    do changed = change(old);
    while (!__atomic_compare_exchange(place, &old, &changed, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

#define ATOMIC(name, changed) \
    template <class T> static inline T name(T* place, T x) { return change_atomically(place, [=](T old) { return changed; }); }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicMin, old < x ? old : x) ATOMIC(atomicMax, old > x ? old : x)
ATOMIC(atomicAnd, old & x) ATOMIC(atomicOr, old | x) ATOMIC(atomicXor, old ^ x)

static inline float __fmul_rn(float x, float y) { return x * y; }
static inline double __dmul_rn(double x, double y) { return x * y; }
static int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }

// They saturate. As PTX says, NaN gives the top bit, except that from 32 bits to 32 it gives 0.
#define CONVERSION(name, Type, lowest, highest) \
    static Type __double2##name##_rz(double x) { \
        return x != x ? (Type)(1ull << (8 * sizeof(Type) - 1)) : x <= lowest ? lowest : x >= highest ? highest : (Type)x; \
    } \
    static Type __float2##name##_rz(float x) { return x != x && sizeof(Type) == 4 ? 0 : __double2##name##_rz(x); }
CONVERSION(int, int, -__INT_MAX__ - 1, __INT_MAX__)
CONVERSION(uint, unsigned, 0u, ~0u)
CONVERSION(ll, long long, -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__)
CONVERSION(ull, unsigned long long, 0ull, ~0ull)

#define UNARY(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    extern "C" double name(double) noexcept;
#define BINARY(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    extern "C" double name(double, double) noexcept;
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(round) UNARY(exp) UNARY(log) UNARY(tanh)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) BINARY(fmod) BINARY(pow) BINARY(atan2)
