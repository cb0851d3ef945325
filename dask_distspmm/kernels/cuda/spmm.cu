// CSR times row-major dense rows, wherever those rows lie.
//
// A team of up to 32 threads sums one row of C, each thread a vector of LANE columns in
// registers, so a team reads a row of B in one coalesced sweep. No team takes on
// 2 * SEGMENT nonzeros: the nonzeros are cut at every multiple of SEGMENT, and a row keeps
// only its head, up to the first cut that is SEGMENT or more past its start. With
// SEGMENT = 4, a row that holds nonzeros 3 to 17 is
//
//     head 3..7     segment 2: 8..11     segment 3: 12..15     segment 4: 16..17
//
// `sum_segments` sums each such segment, and `sum_rows` then adds those to the head, in
// order. Nothing is atomic, so every run gives the same bits, and A needs no preprocessing.
//
// A NARROW row needs so few threads that a warp would read A in 32 places at once. So
// several teams take turns at its nonzeros, which they read side by side, and then add up
// their sums by shuffles.
//
// Macros: SEGMENT, NARROW, and EXTREME. If that is 1 or -1, and not 0, then to add is to
// take the larger or the smaller.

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

// Add the products of IN_FLIGHT nonzeros that lie `step` apart to `sum`, and say whether
// any had its row. Unless FULL, only those before `count` exist. A row's vector is at
// `origin + where[p]` if LOCATED, and else at `origin + where[p] * stride`.
template <bool LOCATED, bool FULL, class T>
__device__ __forceinline__ bool add_group(
    Vector& sum, const T* __restrict__ where, const Value* __restrict__ values, int count,
    int step, i64 origin, unsigned stride)
{
    i64 address[IN_FLIGHT];
    bool present[IN_FLIGHT], any = false;
    Value a[IN_FLIGHT];
    Vector x[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
        bool exists = FULL || k * step < count;
        T place = where[exists ? k * step : 0];
        // Unsigned, 32 bits times 32 bits plus 64 is one instruction.
        u64 number = sizeof(T) == 4 ? (u64)(unsigned)place : (u64)place;
        address[k] = origin + (LOCATED ? number : number * stride);
        a[k] = values[exists ? k * step : 0];
        present[k] = exists && (!LOCATED || address[k] != origin);
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k)
        if (present[k]) x[k] = load(address[k]);
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
        if (present[k]) add_product(sum, a[k], x[k]);
        any |= present[k];
    }
    return any;
}

// Of every `step`th of `count` nonzeros. Only the last group has to test for the end.
template <bool LOCATED, class T>
__device__ __forceinline__ bool add_products(
    Vector& sum, const T* __restrict__ where, const Value* __restrict__ values, int count,
    int step, i64 origin, unsigned stride)
{
    bool any = false;
    const int group = IN_FLIGHT * step;
#pragma unroll 1
    for (; count > group - step; count -= group, where += group, values += group)
        any |= add_group<LOCATED, true>(sum, where, values, count, step, origin, stride);
    if (count > 0)
        any |= add_group<LOCATED, false>(sum, where, values, count, step, origin, stride);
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

// Both passes work on `vectors` vectors of each row, with `1 << split` teams of `1 << shift`
// threads. `addresses` is null if every row of B is at `origin + index * stride`, and then
// the stride is below 2^32. `partials` has a row of `vectors` vectors for each segment.
#define OPERANDS                                                                      \
    const INDEX* __restrict__ indptr, const INDEX* __restrict__ indices,              \
    const Value* __restrict__ values, const i64* __restrict__ addresses, i64 rows,    \
    i64 origin, i64 stride, i64 vectors, i64 shift, i64 partials, i64 split

// A thread's place: its row or segment, its team, and its vector.
struct Place {
    i64 item, byte;
    int team, teams, threads;
    bool is_spare;

    __device__ __forceinline__ Place(i64 vectors, int shift, int split) {
        teams = NARROW ? 1 << split : 1;
        threads = 1 << shift;
        item = thread_number() >> (NARROW ? shift + split : shift);
        team = threadIdx.x >> shift & (teams - 1);
        i64 vector = ((i64)blockIdx.y << shift) + (threadIdx.x & (threads - 1));
        is_spare = vector >= vectors;
        byte = vector * (i64)sizeof(Vector);
    }

    // Give the first team the sum of all teams' sums, and say whether this thread has it.
    __device__ __forceinline__ bool collects(Vector& sum) const {
#if NARROW
        int size = teams * threads;
        unsigned group = 0xffffffffu >> (32 - size) << (threadIdx.x & (32 - size));
        for (int distance = size / 2; distance >= threads; distance /= 2) {
            Vector other;
#pragma unroll
            for (int k = 0; k < PARTS * LANE; ++k)
                other.part[k] = __shfl_down_sync(group, sum.part[k], distance, size);
            add(sum, other);
        }
#endif
        return team == 0 && !is_spare;
    }
};

// This thread's share of `count` nonzeros. A spare thread has none, but takes part in shuffles.
#define ADD_PRODUCTS(sum, first, count)                                                   \
    (!me.is_spare && (addresses                                                           \
        ? add_products<true>(sum, addresses + first + me.team, values + first + me.team,  \
                             count - me.team, me.teams, origin + me.byte, 1)              \
        : add_products<false>(sum, indices + first + me.team, values + first + me.team,   \
                              count - me.team, me.teams, origin + me.byte, (unsigned)stride)))

extern "C" __global__ void __launch_bounds__(THREADS) sum_segments(OPERANDS, i64 segments)
{
    const Place me(vectors, shift, split);
    if (me.item >= segments) return;
    i64 first = me.item * SEGMENT, row = at_most(indptr, rows, first) - 1;
    if (first < (i64)indptr[row] + SEGMENT) return;  // part of a head
    int count = (int)least(indptr[row + 1] - first, SEGMENT);
    Vector sum = nothing();
    (void)ADD_PRODUCTS(sum, first, count);
    if (me.collects(sum))
        store(partials + me.item * vectors * (i64)sizeof(Vector) + me.byte, sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_rows(
    OPERANDS, i64 out, i64 out_stride, i64 accumulate)
{
    const Place me(vectors, shift, split);
    if (me.item >= rows) return;
    i64 first = indptr[me.item], last = indptr[me.item + 1];
    i64 segment = (first + 2 * SEGMENT - 1) / SEGMENT;
    int count = (int)(least(last, segment * SEGMENT) - first);
    Vector sum = nothing();
    bool any = ADD_PRODUCTS(sum, first, count) || (NARROW && count);
    if (!me.collects(sum)) return;
    if (segment * SEGMENT < last) {
        i64 size = vectors * (i64)sizeof(Vector), end = (last + SEGMENT - 1) / SEGMENT;
        add(sum, tree_sum<FAN_IN * FAN_IN>(partials + segment * size + me.byte, size, end - segment));
        any = true;
    }
    i64 target = out + me.item * out_stride + me.byte;
    if (accumulate) {
        if (!any) return;
        add(sum, from_bits(__ldcs((const Bits*)target)));
    }
    store(target, sum);
}
