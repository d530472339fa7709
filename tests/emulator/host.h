// What CUDA gives a kernel, for g++. Atomics are relaxed, as on a GPU, so ThreadSanitizer sees only real barriers.
// `threads.h` comes before it.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads)
#define shared_words own_block->words

static void __syncthreads() { own_block->barrier.wait(); }

template <class T> static T __shfl_down_sync(unsigned, T value, int distance) {
    Barrier& barrier = own_block->warp_barriers[threadIdx.x / WARP];
    own_block->shuffled[threadIdx.x] = value;
    barrier.wait();
    if (threadIdx.x % WARP + distance < WARP) value = own_block->shuffled[threadIdx.x + distance];
    barrier.wait();
    return value;
}

template <class T> static T* global(long long address) { return (T*)address; }
#define known_global global

template <class T> static T load_relaxed(const T* place) {
    T value;
    __atomic_load(place, &value, __ATOMIC_RELAXED);
    return value;
}

template <class T> static void store_relaxed(T* place, T value) { __atomic_store(place, &value, __ATOMIC_RELAXED); }
static unsigned add_and_release(unsigned* place, unsigned term) { return __atomic_fetch_add(place, term, __ATOMIC_RELEASE); }

static unsigned load_and_acquire(const unsigned* place) {
    sched_yield();
    return __atomic_load_n(place, __ATOMIC_ACQUIRE);
}

template <class T, class Change> static T change_atomically(T* place, Change change) {
    T old = load_relaxed(place), changed;
    do changed = change(old);
    while (!__atomic_compare_exchange(place, &old, &changed, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

#define ATOMIC(name, changed) \
    template <class T> static T name(T* place, T x) { return change_atomically(place, [=](T old) { return changed; }); }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicMin, old < x ? old : x) ATOMIC(atomicMax, old > x ? old : x)
ATOMIC(atomicAnd, old & x) ATOMIC(atomicOr, old | x) ATOMIC(atomicXor, old ^ x)

static float __fmul_rn(float x, float y) { return x * y; }
static double __dmul_rn(double x, double y) { return x * y; }
static int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }

// They saturate, and give 0 for NaN.
#define CONVERSION(name, Type, lowest, highest) \
    static Type __double2##name##_rz(double x) { return x != x ? 0 : x <= lowest ? lowest : x >= highest ? highest : (Type)x; } \
    static Type __float2##name##_rz(float x) { return __double2##name##_rz(x); }
CONVERSION(int, int, -__INT_MAX__ - 1, __INT_MAX__)
CONVERSION(uint, unsigned, 0u, ~0u)
CONVERSION(ll, long long, -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__)
CONVERSION(ull, unsigned long long, 0ull, ~0ull)

#define UNARY(name) \
    static float name(float x) { return __builtin_##name##f(x); } \
    extern "C" double name(double) noexcept;
#define BINARY(name) \
    static float name(float x, float y) { return __builtin_##name##f(x, y); } \
    extern "C" double name(double, double) noexcept;
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(round) UNARY(exp) UNARY(log) UNARY(tanh)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) BINARY(fmod) BINARY(pow) BINARY(atan2)
