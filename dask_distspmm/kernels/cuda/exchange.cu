// Copy and add the rows that ranks exchange. Each thread takes one vector of a row at a time.

#include "rows.cuh"

#define FOR_EACH_VECTOR(n) \
    for (i64 n = thread_number(); n < count * vectors; n += (i64)gridDim.x * blockDim.x)

// Copy some rows of a node's buffer from the devices that hold them to the same rows of `out`.
// `table` has each device's first row, and then the address that row 0 would have there.
extern "C" __global__ void __launch_bounds__(THREADS) pull_rows(
    const i64* __restrict__ rows, i64 count, i64 vectors, Vector* out,
    const i64* __restrict__ table, i64 devices)
{
    FOR_EACH_VECTOR(n) {
        i64 row = rows[n / vectors], byte = (row * vectors + n % vectors) * (i64)sizeof(Vector);
        i64 origin = table[devices + at_most(table, devices, row) - 1];
        store((i64)out + byte, load<true>(origin + byte));
    }
}

// out[rows] += values, where no row comes twice. With `starts`, `out[rows[i]]` instead gets
// each of `values[places[starts[i]:starts[i + 1]]]` added in turn.
extern "C" __global__ void __launch_bounds__(THREADS) add_rows(
    const i64* __restrict__ rows, const i64* __restrict__ starts, const i64* __restrict__ places,
    i64 count, i64 vectors, Vector* out, const Vector* __restrict__ values)
{
    FOR_EACH_VECTOR(n) {
        i64 i = n / vectors, column = n % vectors;
        i64 target = (i64)(out + rows[i] * vectors + column);
        Vector sum = load<true>(target);
        for (i64 t = starts ? starts[i] : i, end = starts ? starts[i + 1] : i + 1; t < end; ++t) {
            Vector term = load<true>((i64)(values + (starts ? places[t] : t) * vectors + column));
#pragma unroll
            for (int k = 0; k < PARTS * LANE; ++k) sum.part[k] += term.part[k];
        }
        store(target, sum);
    }
}
