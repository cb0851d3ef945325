// Enough of CUDA C to run our kernels, unchanged, on the CPU. They use no barrier, and
// their shuffles read only higher lanes. So threads may run one after another: the warps in
// any order, and each from its last lane to its first.
#include <string.h>
#include <type_traits>
#include <vector>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __popcll __builtin_popcountll

struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct Dimensions { unsigned x, y; };
static thread_local Dimensions threadIdx, blockIdx, blockDim, gridDim;

enum Status { FINE, MISALIGNED, WRONG_ARGUMENT_COUNT, DIVERGENT };
static thread_local Status status;

// An allocation, and the bounds of what a launch has read and written there.
struct Span { long long low, high; };
struct Watch { Span whole, touched[2]; };
static thread_local Watch *watches, *last_watch;

// A GPU faults on a vector whose address is no multiple of its size.
template <class T> inline T* checked(T* address, bool writes) {
    long long low = (long long)address, high = low + sizeof(T);
    if (low % sizeof(T)) status = MISALIGNED;
    for (Watch* watch = watches; watch < last_watch; ++watch)
        if (watch->whole.low <= low && low < watch->whole.high) {
            Span& span = watch->touched[writes];
            if (!span.high || low < span.low) span.low = low;
            if (high > span.high) span.high = high;
        }
    return address;
}
template <class T> inline T __ldg(const T* address) { return *checked(address, false); }
template <class T> inline T __ldcs(const T* address) { return *checked(address, false); }
template <class T> inline void __stcs(T* address, T value) { *checked(address, true) = value; }

// What each lane of the running warp has offered to its shuffles, in turn.
struct Offer { unsigned mask; double value; };
static thread_local std::vector<Offer> offers[32];

template <class T> inline T __shfl_down_sync(unsigned mask, T x, int distance, int size) {
    unsigned lane = threadIdx.x % 32, source = lane + distance;
    offers[lane].push_back({mask, x});
    if (lane % size + distance >= size) source = lane;
    size_t turn = offers[lane].size() - 1;
    if (mask >> lane & mask >> source & 1 && turn < offers[source].size())
        return offers[source][turn].value;
    status = DIVERGENT;
    return x;
}

// All lanes that a shuffle names must have come to it, with the same mask.
inline void end_warp() {
    for (auto& own : offers)
        for (unsigned other = 0; other < 32 && !own.empty(); ++other)
            if (own[0].mask >> other & 1)
                if (offers[other].size() != own.size() || offers[other][0].mask != own[0].mask)
                    status = DIVERGENT;
    for (auto& own : offers) own.clear();
}

template <class... A, size_t... N>
inline void call(void (*kernel)(A...), const long long* words, std::index_sequence<N...>) {
    static_assert(((sizeof(A) == 8) && ...), "the launcher passes 64-bit words");
    kernel((A)words[N]...);
}

// `shape` is the grid's two lengths, the block's, the number of words, whether the warps run
// last to first, and the number of watches. Each word is left 0 if its parameter is const.
template <class... A>
int run(void (*kernel)(A...), const long long* shape, long long* words, Watch* all) {
    if (shape[3] != sizeof...(A)) return WRONG_ARGUMENT_COUNT;
    watches = all;
    last_watch = all + shape[5];
    status = FINE;
    gridDim = {(unsigned)shape[0], (unsigned)shape[1]};
    blockDim = {(unsigned)shape[2], 1};
    long long threads = shape[0] * shape[1] * shape[2];
    for (long long n = 0; n < threads; ++n) {
        long long t = shape[4] ? threads - 1 - n : n ^ 31, block = t / blockDim.x;
        threadIdx = {(unsigned)(t % blockDim.x), 0};
        blockIdx = {(unsigned)(block % gridDim.x), (unsigned)(block / gridDim.x)};
        call(kernel, words, std::index_sequence_for<A...>());
        if (t % 32 == 0) end_warp();
    }
    ((*words++ = !std::is_const_v<std::remove_pointer_t<A>>), ...);
    return status;
}
