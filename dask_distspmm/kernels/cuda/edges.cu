// The kernels of `sddmm`, and of the gradients of a product that takes a maximum or minimum.
//
// Nothing is atomic, and no thread waits for another.

#include "rows.cuh"

// A thread adds this many vectors' products in REAL, and then those sums in double.
#define RUN 16

// `values[p] *= left[i] . B[j]`, by one thread for each nonzero. Its row of B is at
// `addresses[p]`, which is 0 if it is not at hand, or else at `origin + j * stride`.
extern "C" __global__ void __launch_bounds__(THREADS) sample(
    const INDEX* __restrict__ indptr, const INDEX* __restrict__ indices,
    Value* __restrict__ values, const i64* __restrict__ addresses, i64 rows, i64 nnz,
    i64 origin, i64 stride, i64 left, i64 vectors)
{
    i64 p = thread_number(), size = sizeof(Vector);
    if (p >= nnz || (addresses && !addresses[p])) return;
    i64 right = addresses ? addresses[p] : origin + indices[p] * stride;
    left += (at_most(indptr, rows, p) - 1) * vectors * size;
    double total[PARTS] = {};
    for (i64 first = 0; first < vectors; first += RUN) {
        Value sum = Value();
        i64 last = least(first + RUN, vectors);
#pragma unroll 4
        for (i64 v = first; v < last; ++v) {
            Vector x = load(left + v * size), y = load(right + v * size);
#pragma unroll
            for (int k = 0; k < PARTS * LANE; k += PARTS) {
                sum.part[0] += x.part[k] * y.part[k];
#if PARTS == 2
                sum.part[0] -= x.part[k + 1] * y.part[k + 1];
                sum.part[1] += x.part[k] * y.part[k + 1] + x.part[k + 1] * y.part[k];
#endif
            }
        }
#pragma unroll
        for (int k = 0; k < PARTS; ++k) total[k] += sum.part[k];
    }
    Value a = values[p];
#if PARTS == 1
    values[p].part[0] = a.part[0] * total[0];
#else
    values[p].part[0] = a.part[0] * total[0] - a.part[1] * total[1];
    values[p].part[1] = a.part[0] * total[1] + a.part[1] * total[0];
#endif
}

// The gradients of a maximum or minimum, in three passes over C-ordered matrices. A term
// *wins* if it equals the result.
#define TERMS                                                                 \
    const INDEX* __restrict__ indptr, const INDEX* __restrict__ indices,      \
    const REAL* __restrict__ values, i64 rows, i64 width,                     \
    const REAL* __restrict__ X, const REAL* __restrict__ result

// Divide each entry of `shares`, a copy of the result's gradient, by its number of winners.
extern "C" __global__ void __launch_bounds__(THREADS) share_out(
    TERMS, REAL* __restrict__ shares)
{
    i64 at = thread_number(), i = at / width, k = at % width, winners = 0;
    if (i >= rows) return;
    for (i64 p = indptr[i]; p < indptr[i + 1]; ++p)
        winners += values[p] * X[indices[p] * width + k] == result[at];
    shares[at] /= winners;
}

// The gradient of each value.
extern "C" __global__ void __launch_bounds__(THREADS) to_values(
    TERMS, const REAL* __restrict__ shares, REAL* __restrict__ out, i64 nnz)
{
    i64 p = thread_number();
    if (p >= nnz) return;
    i64 first = (at_most(indptr, rows, p) - 1) * width;
    double total = 0;
    for (i64 k = 0; k < width; ++k) {
        REAL x = X[indices[p] * width + k];
        if (values[p] * x == result[first + k]) total += x * shares[first + k];
    }
    out[p] = total;
}

// The gradient of each entry of X. The block is the transpose.
extern "C" __global__ void __launch_bounds__(THREADS) to_rows(
    TERMS, const REAL* __restrict__ shares, REAL* __restrict__ out)
{
    i64 at = thread_number(), j = at / width, k = at % width;
    if (j >= rows) return;
    double total = 0;
    for (i64 p = indptr[j]; p < indptr[j + 1]; ++p) {
        i64 entry = indices[p] * width + k;
        if (values[p] * X[at] == result[entry]) total += values[p] * shares[entry];
    }
    out[at] = total;
}
