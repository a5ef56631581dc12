// One decoding step for up to 16 rows, on a CPU with AVX-512 bfloat16. native.py builds and calls it.
//
// Through torch, such a step is some 3,000 small operations, whose overhead outweighs their work.
// Here a vector holds one feature of all 16 rows, so the weights are read once, as they are stored.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define ROWS 16
#define BLOCK 16  // output features computed together
#define MAX_RANK 512
#define MAX_HEAD 256

typedef __m512 Feature;
typedef __m512i Pair;  // two neighbouring features in bfloat16, as the dot product takes them
typedef uint16_t Half;

typedef struct {
    const Half *weight, *down, *up;  // the last two are LoRA's A and scaled B
    const float *bias;
    int64_t outputs, inputs, rank;
} Linear;

typedef struct {
    Linear q, k, v, o, gate, up, down;
    const float *attention_norm, *mlp_norm;  // already times the root of the width
} Layer;

typedef struct {
    Half *cache;  // [layer][key or value][head][capacity][head size]
    const uint8_t *on_path;
    int64_t capacity, node;
} Row;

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
    Feature *sums, const Half *matrix, const Pair *x, int64_t inputs) {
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

// Adds to y if `onto`. The LoRA term joins the float32 sums, so one of any size counts.
static void linear(const Linear *layer, const Pair *x, Feature *y, int onto) {
    Pair narrow[MAX_RANK / 2];
    for (int64_t start = 0; start < layer->rank; start += BLOCK) {
        Feature sums[BLOCK] = {0};
        accumulate(sums, layer->down + start * layer->inputs, x, layer->inputs);
        for (int n = 0; n < BLOCK; n += 2) narrow[(start + n) / 2] = pair(sums[n], sums[n + 1]);
    }
#pragma omp for schedule(static)
    for (int64_t start = 0; start < layer->outputs; start += BLOCK) {
        Feature sums[BLOCK] = {0};
        accumulate(sums, layer->weight + start * layer->inputs, x, layer->inputs);
        accumulate(sums, layer->up + start * layer->rank, narrow, layer->rank);
#pragma GCC unroll 16
        for (int n = 0; n < BLOCK; n++) {
            Feature sum = sums[n] + (layer->bias ? layer->bias[start + n] : 0.f);
            if (onto) sum += y[start + n];
            y[start + n] = sum;
        }
    }
}

static void normalise(const Feature *x, const float *weight, float epsilon, int64_t width, Pair *y) {
#pragma omp single
    {
        Feature squares = _mm512_set1_ps(epsilon * epsilon);
        for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
        Feature inverse = 1 / _mm512_sqrt_ps(squares);
        for (int64_t i = 0; i < width; i += 2)
            y[i / 2] = pair(x[i] * inverse * weight[i], x[i + 1] * inverse * weight[i + 1]);
    }
}

// One row's head, in bfloat16. With `angles`, which are the cosines and then the sines, it is rotated.
static void take_head(const Feature *head, const Feature *angles, int row, int size, Half *out) {
    float values[MAX_HEAD];
    for (int i = 0; i < size; i++) {
        float other = head[i < size / 2 ? i + size / 2 : i - size / 2][row];
        values[i] = angles ? head[i][row] * angles[i][row] + other * angles[size + i][row] : head[i][row];
    }
    for (int i = 0; i < size; i += 16)
        _mm256_storeu_si256((__m256i *)(out + i), (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(values + i)));
}

// The query in `head` becomes its result.
static void attend(Feature *head, const Feature *angles, int row, int size, const Half *keys,
                   const Half *values, const int32_t *path, int length) {
    Half query[MAX_HEAD];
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

// `hidden` goes in as the embeddings and comes out before the last norm. `scratch` has 4 * `room`.
void decode_step(const Layer *layers, int depth, const Row *rows, int count, Feature *hidden,
                 const Feature *angles, int size, float epsilon, Feature *scratch, int room, int threads) {
    Feature *first = scratch, *second = first + room, *third = second + room;
    Pair *x = (Pair *)(third + room);
    int width = layers->q.inputs, kv_heads = layers->k.outputs / size;
    int sharing = layers->q.outputs / layers->k.outputs;
#pragma omp parallel num_threads(threads)
    for (const Layer *layer = layers; layer < layers + depth; layer++) {
        normalise(hidden, layer->attention_norm, epsilon, width, x);
        linear(&layer->q, x, first, 0);
        linear(&layer->k, x, second, 0);
        linear(&layer->v, x, third, 0);
#pragma omp for collapse(2) schedule(static)
        for (int head = 0; head < kv_heads; head++)
            for (int r = 0; r < count; r++) {
                const Row *row = rows + r;
                int32_t path[row->node + 1], length = 0;
                for (int node = 0; node <= row->node; node++) path[length] = node, length += row->on_path[node];
                Half *keys = row->cache + (2 * (layer - layers) * kv_heads + head) * row->capacity * size;
                Half *values = keys + kv_heads * row->capacity * size;
                take_head(second + head * size, angles, r, size, keys + row->node * size);
                take_head(third + head * size, 0, r, size, values + row->node * size);
                for (int h = head * sharing; h < (head + 1) * sharing; h++)
                    attend(first + h * size, angles, r, size, keys, values, path, length);
            }
#pragma omp for schedule(static)
        for (int i = 0; i < layer->o.inputs; i += 2) x[i / 2] = pair(first[i], first[i + 1]);
        linear(&layer->o, x, hidden, 1);
        normalise(hidden, layer->mlp_norm, epsilon, width, x);
        linear(&layer->gate, x, first, 0);
        linear(&layer->up, x, second, 0);
#pragma omp for schedule(static)
        for (int i = 0; i < layer->down.inputs; i += 2)
            x[i / 2] = pair(first[i] / (1 + exponential(-first[i])) * second[i],
                            first[i + 1] / (1 + exponential(-first[i + 1])) * second[i + 1]);
        linear(&layer->down, x, hidden, 1);
    }
}
