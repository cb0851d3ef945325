// CSR times row-major dense rows, wherever those rows lie.
//
// A group of up to 32 threads sums one row of C, each thread a vector of LANE columns in
// registers, so a group reads a row of B in one coalesced sweep. No group takes on
// 2 * SEGMENT nonzeros: the nonzeros are cut at every multiple of SEGMENT, and a row keeps
// only its head, up to the first cut that is SEGMENT or more past its start. With
// SEGMENT = 4, a row that holds nonzeros 3 to 17 is
//
//     head 3..7     segment 2: 8..11     segment 3: 12..15     segment 4: 16..17
//
// `sum_segments` sums each such segment, and `sum_rows` then adds those to the head, in
// order. Nothing is atomic and no thread waits for another, so every run gives the same
// bits, and A needs no preprocessing.
//
// Macros: REAL (float or double), PARTS (2 for complex numbers, else 1), LANE, INDEX and
// SEGMENT. Every parameter of a kernel is 64 bits wide. Strides are in bytes.

typedef long long i64;
typedef unsigned long long u64;

#define THREADS 128
// Rows of B that a thread has asked for before it uses the first.
#define IN_FLIGHT 4
// Segments' sums are added this many at a time, so that rounding errors don't pile up.
#define FAN_IN 64

struct Value { REAL part[PARTS]; };
struct Vector { REAL part[PARTS * LANE]; };

template <int BYTES> struct Word;
template <> struct Word<4> { typedef int type; };
template <> struct Word<8> { typedef int2 type; };
template <> struct Word<16> { typedef int4 type; };
typedef Word<sizeof(Vector)>::type Bits;

__device__ __forceinline__ Vector from_bits(Bits bits) {
    Vector x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

__device__ __forceinline__ Vector load(i64 address) {
    return from_bits(__ldg((const Bits*)address));
}

// Marked as streaming, so that C doesn't push B out of the cache.
__device__ __forceinline__ void store(i64 address, Vector x) {
    Bits bits;
    memcpy(&bits, &x, sizeof x);
    __stcs((Bits*)address, bits);
}

__device__ __forceinline__ void add(Vector& sum, Vector x) {
#pragma unroll
    for (int k = 0; k < PARTS * LANE; ++k) sum.part[k] += x.part[k];
}

__device__ __forceinline__ void add_product(Vector& sum, Value a, Vector x) {
#pragma unroll
    for (int k = 0; k < PARTS * LANE; k += PARTS) {
#if PARTS == 1
        sum.part[k] += a.part[0] * x.part[k];
#else
        sum.part[k] += a.part[0] * x.part[k] - a.part[1] * x.part[k + 1];
        sum.part[k + 1] += a.part[0] * x.part[k + 1] + a.part[1] * x.part[k];
#endif
    }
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

// The address of each nonzero's row of B, or 0 if that row is not at hand.
//
// `table` has the starts, stops, origins and strides of the stretches of rows. If `words`
// is given, only the rows whose bits are set were packed, and `before` counts the bits
// before each word. Each thread notes in `counts` how many rows it found.
extern "C" __global__ void locate(
    const INDEX* __restrict__ indices, i64 nnz, i64 offset,
    const i64* __restrict__ table, i64 stretches,
    const u64* __restrict__ words, const i64* __restrict__ before,
    i64* __restrict__ addresses, i64* __restrict__ counts)
{
    i64 found = 0;
    for (i64 p = thread_number(); p < nnz; p += (i64)gridDim.x * blockDim.x) {
        i64 row = indices[p] + offset, position = row, address = 0;
        i64 s = at_most(table, stretches, row) - 1;
        bool at_hand = s >= 0 && row < table[stretches + s];
        if (at_hand && words) {
            u64 word = words[row >> 6], bit = 1ull << (row & 63);
            at_hand = (word & bit) != 0;
            position = before[row >> 6] + __popcll(word & (bit - 1));
        }
        if (at_hand) {
            address = table[2 * stretches + s] + position * table[3 * stretches + s];
            ++found;
        }
        addresses[p] = address;
    }
    counts[thread_number()] = found;
}

// Add `count` nonzeros' products to `sum`, and say whether any had its row. That row's
// vector is at `origin + where[p]` if LOCATED, and else at `origin + where[p] * stride`.
template <bool LOCATED, class T>
__device__ __forceinline__ bool add_products(
    Vector& sum, const T* __restrict__ where, const Value* __restrict__ values, int count,
    i64 origin, i64 stride)
{
    bool any = false;
#pragma unroll 1
    for (int p = 0; p < count; p += IN_FLIGHT) {
        T place[IN_FLIGHT];
        bool present[IN_FLIGHT];
        Value a[IN_FLIGHT];
        Vector x[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            int q = p + k < count ? p + k : p;
            place[k] = where[q];
            a[k] = values[q];
            present[k] = p + k < count && (!LOCATED || place[k] != 0);
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            x[k] = Vector();
            if (present[k]) x[k] = load(origin + (LOCATED ? place[k] : place[k] * stride));
        }
        // An absent term is 0 * 0, even if its value is infinite.
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            add_product(sum, present[k] ? a[k] : Value(), x[k]);
            any |= present[k];
        }
    }
    return any;
}

// The sum of `count` vectors, as a tree in which each term is the sum of STEP of them.
template <int STEP>
__device__ __forceinline__ Vector tree_sum(i64 address, i64 stride, i64 count) {
    Vector sum = Vector();
#pragma unroll 1
    for (i64 k = 0; k < count; k += STEP)
        add(sum, tree_sum<STEP / FAN_IN>(address + k * stride, stride, least(STEP, count - k)));
    return sum;
}

template <>
__device__ __forceinline__ Vector tree_sum<1>(i64 address, i64 stride, i64 count) {
    Vector sum = Vector();
#pragma unroll 4
    for (int k = 0; k < (int)count; ++k) add(sum, load(address + k * stride));
    return sum;
}

// Both passes work on `vectors` vectors of each row, with groups of `1 << shift` threads.
// `addresses` is null if every row of B is at `origin + index * stride`. `partials` has a
// row of `vectors` vectors for each segment.
#define OPERANDS                                                                      \
    const INDEX* __restrict__ indptr, const INDEX* __restrict__ indices,              \
    const Value* __restrict__ values, const i64* __restrict__ addresses, i64 rows,    \
    i64 origin, i64 stride, i64 vectors, i64 shift, i64 partials

#define ADD_PRODUCTS(sum, first, count)                                               \
    (addresses                                                                        \
        ? add_products<true>(sum, addresses + first, values + first, count, origin + byte, 1) \
        : add_products<false>(sum, indices + first, values + first, count, origin + byte, stride))

__device__ __forceinline__ i64 vector_number(i64 shift) {
    return ((i64)blockIdx.y << shift) + (threadIdx.x & ((1 << shift) - 1));
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_segments(OPERANDS, i64 segments)
{
    i64 segment = thread_number() >> shift, vector = vector_number(shift);
    if (segment >= segments || vector >= vectors) return;
    i64 first = segment * SEGMENT, byte = vector * (i64)sizeof(Vector);
    i64 row = at_most(indptr, rows, first) - 1;
    if (first < (i64)indptr[row] + SEGMENT) return;  // part of a head
    int count = (int)least(indptr[row + 1] - first, SEGMENT);
    Vector sum = Vector();
    ADD_PRODUCTS(sum, first, count);
    store(partials + segment * vectors * (i64)sizeof(Vector) + byte, sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_rows(
    OPERANDS, i64 out, i64 out_stride, i64 accumulate)
{
    i64 row = thread_number() >> shift, vector = vector_number(shift);
    if (row >= rows || vector >= vectors) return;
    i64 first = indptr[row], last = indptr[row + 1], byte = vector * (i64)sizeof(Vector);
    i64 segment = (first + 2 * SEGMENT - 1) / SEGMENT;
    int count = (int)(least(last, segment * SEGMENT) - first);
    Vector sum = Vector();
    bool any = ADD_PRODUCTS(sum, first, count);
    if (segment * SEGMENT < last) {
        i64 size = vectors * (i64)sizeof(Vector), end = (last + SEGMENT - 1) / SEGMENT;
        add(sum, tree_sum<FAN_IN * FAN_IN>(partials + segment * size + byte, size, end - segment));
        any = true;
    }
    i64 target = out + row * out_stride + byte;
    if (accumulate) {
        if (!any) return;
        add(sum, from_bits(__ldcs((const Bits*)target)));
    }
    store(target, sum);
}
