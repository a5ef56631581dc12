// One decoding step for up to 16 rows on a CPU. sampler.py builds and calls it.
//
// Through torch, such a step is some 3,000 small operations, whose overhead outweighs their work.
// Here a vector holds one feature of all 16 rows, so the weights are read once, as they are stored.

#include <math.h>
#include <stdint.h>

#define ROWS 16
#define BLOCK 16  // output features computed together
#define MAX_RANK 512
#define MAX_HEAD 256

#ifdef __AVX512BF16__
#include "bfloat16.h"
#else
#include "float32.h"
#endif

typedef struct {
    const Stored *weight, *down, *up;  // the last two are LoRA's A and scaled B
    const float *bias;
    int64_t outputs, inputs, rank;
} Linear;

typedef struct {
    Linear q, k, v, o, gate, up, down;
    const float *attention_norm, *mlp_norm;  // already times the root of the width
} Layer;

typedef struct {
    Stored *cache;  // [layer][key or value][head][capacity][head size]
    const uint8_t *on_path;
    int64_t capacity, node;
} Row;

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
        Feature squares = (Feature){0} + epsilon * epsilon;
        for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
        Feature inverse = 1 / root(squares);
        for (int64_t i = 0; i < width; i += 2)
            y[i / 2] = pair(x[i] * inverse * weight[i], x[i + 1] * inverse * weight[i + 1]);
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
                Stored *keys = row->cache + (2 * (layer - layers) * kv_heads + head) * row->capacity * size;
                Stored *values = keys + kv_heads * row->capacity * size;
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
