// The arithmetic of decode_step.c in bfloat16, for a CPU with AVX-512 bfloat16.

#include <immintrin.h>

typedef __m512 Feature;
typedef __m512i Pair;  // two neighbouring features in bfloat16, as the dot product takes them
typedef uint16_t Stored;

static inline Feature root(Feature x) { return _mm512_sqrt_ps(x); }

static inline Pair pair(Feature first, Feature second) {
    Pair low = _mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(first));
    return low | _mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(second)), 16);
}

static inline Feature exponential(Feature x) {
    x = _mm512_min_ps(_mm512_set1_ps(80), _mm512_max_ps(_mm512_set1_ps(-80), x));
    Feature n = _mm512_roundscale_ps(x * 1.44269504f, 0), r = x - n * 0.69314718f;
    return _mm512_scalef_ps(1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r / 120.f)))), n);
}

static inline __attribute__((always_inline)) void accumulate(
    Feature *sums, const Stored *matrix, const Pair *x, int64_t inputs) {
    const int32_t *pairs = (const int32_t *)matrix;
    int64_t width = inputs / 2;
    for (int64_t k = 0; k < width; k++) {
        __builtin_prefetch(pairs + BLOCK * (width + k), 0, 2);  // the next block, a line a turn
#pragma GCC unroll 16
        for (int n = 0; n < BLOCK; n++)
            sums[n] = _mm512_dpbf16_ps(
                sums[n], (__m512bh)x[k], (__m512bh)_mm512_set1_epi32(pairs[n * width + k]));
    }
}

// One row's head, in bfloat16. With `angles`, which are the cosines and then the sines, it is rotated.
static void take_head(const Feature *head, const Feature *angles, int row, int size, Stored *out) {
    float values[MAX_HEAD];
    for (int i = 0; i < size; i++) {
        float other = head[i < size / 2 ? i + size / 2 : i - size / 2][row];
        values[i] = angles ? head[i][row] * angles[i][row] + other * angles[size + i][row] : head[i][row];
    }
    for (int i = 0; i < size; i += 16)
        _mm256_storeu_si256((__m256i *)(out + i), (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(values + i)));
}

// The query in `head` becomes its result.
static void attend(Feature *head, const Feature *angles, int row, int size, const Stored *keys,
                   const Stored *values, const int32_t *path, int length) {
    Stored query[MAX_HEAD];
    float weights[length + 16], highest = -INFINITY;
    take_head(head, angles, row, size, query);
    for (int t = 0; t < length; t++) {
        Feature sum = {0};
        for (int i = 0; i < size; i += 32)
            sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_loadu_si512(query + i),
                                   (__m512bh)_mm512_loadu_si512(keys + (int64_t)path[t] * size + i));
        weights[t] = _mm512_reduce_add_ps(sum);
        highest = weights[t] > highest ? weights[t] : highest;
    }
    Feature total = {0};
    for (int t = 0; t < length; t += 16) {
        __mmask16 real = length - t < 16 ? (1 << (length - t)) - 1 : 0xffff;
        Feature scores = (_mm512_maskz_loadu_ps(real, weights + t) - highest) / sqrtf(size);
        Feature shares = _mm512_maskz_mov_ps(real, exponential(scores));
        _mm512_storeu_ps(weights + t, shares);
        total += shares;
    }
    float inverse = 1 / _mm512_reduce_add_ps(total);
    for (int i = 0; i < size; i += 32) {
        Feature even = {0}, odd = {0};
        for (int t = 0; t < length; t++) {
            Pair both = _mm512_loadu_si512(values + (int64_t)path[t] * size + i);
            even += weights[t] * (Feature)_mm512_slli_epi32(both, 16);
            odd += weights[t] * (Feature)(both & _mm512_set1_epi32(-65536));
        }
        for (int j = 0; j < 16; j++) {
            ((float *)(head + i + 2 * j))[row] = even[j] * inverse;
            ((float *)(head + i + 2 * j + 1))[row] = odd[j] * inverse;
        }
    }
}
