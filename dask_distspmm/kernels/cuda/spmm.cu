// CSR times row-major dense rows, wherever those rows lie.
//
// A team of up to 32 threads sums one row of C, each thread a vector of LANE columns in
// registers, so a team reads a row of B in coalesced loads. The time goes to waiting for
// those, so a thread keeps few registers, and the device has room for many.
//
// A row of over SEGMENT nonzeros is cut at each multiple of SEGMENT except the first in it.
// With SEGMENT = 4, a row that holds nonzeros 3 to 17 is
//
//     segment 1: 3..7     segment 2: 8..11     segment 3: 12..15     segment 4: 16..17
//
// `sum_rows` sums the segments, which take longest and so go first, and the short rows.
// `add_segments` then adds up each long row's, in order. Nothing is atomic, so every run
// gives the same bits.
//
// A NARROW row needs so few threads that a warp would read A in 32 places at once. So
// several teams take turns at its nonzeros, which they read side by side, and then add up
// their sums by shuffles.
//
// Macros: SEGMENT and NARROW. IN_FLIGHT is the rows of B that a thread asks for before it
// uses the first, and RESIDENT the threads that a multiprocessor should have room for. If
// LOCATED, nonzeros come with addresses in place of columns. If EXTREME is 1 or -1, and
// not 0, then to add is to take the larger or the smaller. COMBINE makes a term of an entry
// a and a row x: 0 is a * x, 1 is a + x, and 2 is x alone.

#include "rows.cuh"

#if LOCATED
typedef i64 Where;
#else
typedef INDEX Where;
#endif

// Segments' sums are added this many at a time, so that rounding errors don't pile up.
#define FAN_IN 64

// The identity of the reduction: zeros, or infinities for an extreme.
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
#if COMBINE == 2
    add(sum, x);
#elif COMBINE == 1
#pragma unroll
    for (int k = 0; k < PARTS * LANE; ++k) x.part[k] += a.part[k % PARTS];
    add(sum, x);
#elif EXTREME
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
template <bool FULL>
__device__ __forceinline__ bool add_group(
    Vector& sum, const Where* __restrict__ where, const Value* __restrict__ values, int count,
    int step, i64 origin, unsigned stride)
{
    i64 address[IN_FLIGHT];
    bool present[IN_FLIGHT], any = false;
    Value a[IN_FLIGHT];
    Vector x[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
        bool exists = FULL || k * step < count;
        Where place = where[exists ? k * step : 0];
        // Unsigned, 32 bits times 32 bits plus 64 is one instruction.
        u64 number = sizeof place == 4 ? (u64)(unsigned)place : (u64)place;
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

// Add the products of every `step`th of `count` nonzeros. Only the last group tests for the end.
__device__ __forceinline__ bool add_products(
    Vector& sum, const Where* __restrict__ where, const Value* __restrict__ values, int count,
    int step, i64 origin, unsigned stride)
{
    bool any = false;
    const int group = IN_FLIGHT * step;
#pragma unroll 1
    for (; count > group - step; count -= group, where += group, values += group)
        any |= add_group<true>(sum, where, values, count, step, origin, stride);
    if (count > 0)
        any |= add_group<false>(sum, where, values, count, step, origin, stride);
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
#pragma unroll 8
    for (int k = 0; k < (int)count; ++k) add(sum, load(address + k * stride));
    return sum;
}

// Write each segment's row, or -1 if the row is short. `owners[segments]` is set if any is long.
extern "C" __global__ void find_long_rows(
    const INDEX* __restrict__ indptr, i64 rows, i64 segments, i64* __restrict__ owners)
{
    i64 segment = thread_number();
    if (segment >= segments) return;
    i64 row = at_most(indptr, rows, segment * SEGMENT) - 1;
    bool is_long = indptr[row + 1] - indptr[row] > SEGMENT;
    owners[segment] = is_long ? row : -1;
    if (is_long) owners[segments] = 1;
}

// Both passes work on `vectors` vectors of each row, in teams of `1 << shift` threads.
// `partials` has a row of that many vectors for each segment.
#define RESULT                                                                          \
    const INDEX* __restrict__ indptr, const i64* __restrict__ owners, i64 segments,     \
    i64 vectors, i64 shift, i64 partials, i64 out, i64 out_stride, i64 accumulate

// A thread's place: its row or segment, which of `1 << split` teams it is in, and its vector.
struct Place {
    i64 item, byte;
    int team, teams, threads;
    bool is_spare;

    __device__ __forceinline__ Place(unsigned block, i64 vectors, int shift, int split) {
        teams = NARROW ? 1 << split : 1;
        threads = 1 << shift;
        item = ((i64)block * THREADS + threadIdx.x) >> (NARROW ? shift + split : shift);
        team = threadIdx.x >> shift & (teams - 1);
        unsigned first = blockIdx.y << shift, lane = threadIdx.x & (threads - 1);
        is_spare = first + lane >= (unsigned)vectors;
        byte = first * (unsigned)sizeof(Vector) + lane * (unsigned)sizeof(Bits);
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

// The first `segment_blocks` blocks take segments. Unless LOCATED, `stride` is below 2^32.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT / THREADS) sum_rows(
    RESULT, const Where* __restrict__ where, const Value* __restrict__ values, i64 rows,
    i64 origin, i64 stride, i64 segment_blocks, i64 segment_split, i64 row_split)
{
    const bool is_segment = blockIdx.x < (unsigned)segment_blocks;
    const Place me(blockIdx.x - (is_segment ? 0 : (unsigned)segment_blocks), vectors, shift,
                   is_segment ? segment_split : row_split);
    INDEX first;
    int count;
    i64 target;
    if (is_segment) {
        i64 row = me.item < segments ? owners[me.item] : -1, cut = me.item * SEGMENT;
        if (row < 0) return;
        first = cut - indptr[row] < SEGMENT ? indptr[row] : cut;
        count = (int)(least(indptr[row + 1], cut + SEGMENT) - first);
        target = partials + me.item * vectors * (i64)sizeof(Vector) + me.byte;
    } else {
        if (me.item >= rows) return;
        first = indptr[me.item];
        INDEX length = indptr[me.item + 1] - first;
        if (length > SEGMENT) return;
        count = (int)length;
        target = out + me.item * out_stride + me.byte;
    }
    // A spare thread has no share of the nonzeros, but takes part in shuffles.
    Vector sum = nothing();
    bool any = !me.is_spare && add_products(
        sum, where + first + me.team, values + first + me.team, count - me.team, me.teams,
        origin + me.byte, (unsigned)stride);
    if (!me.collects(sum)) return;
    if (accumulate && !is_segment) {
        if (!(LOCATED && !NARROW ? any : count)) return;
        add(sum, load<true>(target));
    }
    store(target, sum);
}

// Add up the segments of each long row. The team of the row's first segment does it.
extern "C" __global__ void __launch_bounds__(THREADS) add_segments(RESULT)
{
    const Place me(blockIdx.x, vectors, shift, 0);
    i64 row = me.item < segments && !me.is_spare ? owners[me.item] : -1;
    if (row < 0 || me.item * SEGMENT - indptr[row] >= SEGMENT) return;
    i64 size = vectors * (i64)sizeof(Vector), end = ((i64)indptr[row + 1] - 1) / SEGMENT + 1;
    i64 source = partials + me.item * size + me.byte, target = out + row * out_stride + me.byte;
    Vector sum = tree_sum<FAN_IN * FAN_IN>(source, size, end - me.item);
    if (accumulate) add(sum, load<true>(target));
    store(target, sum);
}
