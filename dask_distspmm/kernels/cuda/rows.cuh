// What all kernels on rows of B share: their types, and how rows are read and written.
//
// Macros: REAL (float or double), PARTS (2 for complex numbers, else 1), LANE and INDEX.
// Every parameter of a kernel is 64 bits wide. Strides are in bytes.

typedef long long i64;
typedef unsigned long long u64;

#define THREADS 128

struct Value { REAL part[PARTS]; };
struct Vector { REAL part[PARTS * LANE]; };

template <int BYTES> struct Word;
template <> struct Word<4> { typedef int type; };
template <> struct Word<8> { typedef int2 type; };
template <> struct Word<16> { typedef int4 type; };
// A vector of 32 bytes is two words, half a warp's row apart, so that each load is coalesced.
enum { WORDS = sizeof(Vector) > 16 ? 2 : 1, WORD_GAP = 16 };
typedef Word<sizeof(Vector) / WORDS>::type Bits;

// What is used only once is marked as streaming, so that it doesn't push B out of the cache.
template <bool ONCE = false>
__device__ __forceinline__ Vector load(i64 address) {
    Bits bits[WORDS];
#pragma unroll
    for (int k = 0; k < WORDS; ++k) {
        const Bits* word = (const Bits*)address + k * WORD_GAP;
        bits[k] = ONCE ? __ldcs(word) : __ldg(word);
    }
    Vector x;
    memcpy(&x, bits, sizeof x);
    return x;
}

__device__ __forceinline__ void store(i64 address, Vector x) {
    Bits bits[WORDS];
    memcpy(bits, &x, sizeof x);
#pragma unroll
    for (int k = 0; k < WORDS; ++k) __stcs((Bits*)address + k * WORD_GAP, bits[k]);
}

__device__ __forceinline__ i64 least(i64 a, i64 b) { return a < b ? a : b; }

__device__ __forceinline__ i64 thread_number() {
    return (i64)blockIdx.x * blockDim.x + threadIdx.x;
}

// How many of `ascending[0:n]` are at most `value`.
template <class T>
__device__ __forceinline__ i64 at_most(const T* __restrict__ ascending, i64 n, i64 value) {
    i64 left = 0;
    while (left < n) {
        i64 middle = (left + n) >> 1;
        if (ascending[middle] <= value) left = middle + 1; else n = middle;
    }
    return left;
}
