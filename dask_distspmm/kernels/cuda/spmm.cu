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
// Macros: SEGMENT, and EXTREME. If that is 1 or -1, and not 0, then to add is to take the
// larger or the smaller.

#include "rows.cuh"

// Rows of B that a thread has asked for before it uses the first.
#define IN_FLIGHT 4
// Segments' sums are added this many at a time, so that rounding errors don't pile up.
#define FAN_IN 64

// The sum of no terms.
__device__ __forceinline__ Vector nothing() {
    Vector x = Vector();
#if EXTREME
    const int bits = 0x7f800000;
    float infinity;
    memcpy(&infinity, &bits, sizeof bits);
#pragma unroll
    for (int k = 0; k < LANE; ++k) x.part[k] = -EXTREME * infinity;
#endif
    return x;
}

__device__ __forceinline__ void add(Vector& sum, Vector x) {
#pragma unroll
    for (int k = 0; k < PARTS * LANE; ++k) {
#if EXTREME
        REAL term = x.part[k];
        if (EXTREME * term > EXTREME * sum.part[k] || term != term) sum.part[k] = term;
#else
        sum.part[k] += x.part[k];
#endif
    }
}

__device__ __forceinline__ void add_product(Vector& sum, Value a, Vector x) {
#if EXTREME
#pragma unroll
    for (int k = 0; k < LANE; ++k) x.part[k] *= a.part[0];
    add(sum, x);
#else
#pragma unroll
    for (int k = 0; k < PARTS * LANE; k += PARTS) {
#if PARTS == 1
        sum.part[k] += a.part[0] * x.part[k];
#else
        sum.part[k] += a.part[0] * x.part[k] - a.part[1] * x.part[k + 1];
        sum.part[k + 1] += a.part[0] * x.part[k + 1] + a.part[1] * x.part[k];
#endif
    }
#endif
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
            if (!EXTREME || present[k]) add_product(sum, present[k] ? a[k] : Value(), x[k]);
            any |= present[k];
        }
    }
    return any;
}

// The sum of `count` vectors, as a tree in which each term is the sum of STEP of them.
template <int STEP>
__device__ __forceinline__ Vector tree_sum(i64 address, i64 stride, i64 count) {
    Vector sum = nothing();
#pragma unroll 1
    for (i64 k = 0; k < count; k += STEP)
        add(sum, tree_sum<STEP / FAN_IN>(address + k * stride, stride, least(STEP, count - k)));
    return sum;
}

template <>
__device__ __forceinline__ Vector tree_sum<1>(i64 address, i64 stride, i64 count) {
    Vector sum = nothing();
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
    Vector sum = nothing();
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
    Vector sum = nothing();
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
