// float32 to bfloat16: to nearest, ties to even. NaN stays NaN, and finite stays finite.
extern "C" __global__ void round_to_halves(
    const unsigned* __restrict__ numbers, unsigned short* __restrict__ halves, long long count)
{
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    unsigned bits = numbers[i], upper = bits >> 16, magnitude = bits & 0x7FFFFFFFu;
    unsigned rounded = (bits + 0x7FFFu + (upper & 1u)) >> 16;
    unsigned kept = magnitude > 0x7F800000u ? upper | 0x40u : upper;
    halves[i] = (unsigned short)(magnitude >= 0x7F7F8000u ? kept : rounded);
}
