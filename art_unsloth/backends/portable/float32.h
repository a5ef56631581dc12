// The arithmetic of decode_step.c in float32, for a CPU with AVX2. bfloat16.h explains the functions.

typedef float Feature __attribute__((vector_size(4 * ROWS)));
typedef float Register __attribute__((vector_size(32)));  // half of a Feature
typedef struct { Feature first, second; } Pair;
typedef float Stored;

static inline Feature root(Feature x) {
    for (int r = 0; r < ROWS; r++) x[r] = sqrtf(x[r]);
    return x;
}

static inline Pair pair(Feature first, Feature second) { return (Pair){first, second}; }

static inline Feature exponential(Feature x) {
    for (int r = 0; r < ROWS; r++) x[r] = expf(x[r]);
    return x;
}

// Four outputs at a time, as there are only 16 registers.
static inline void accumulate(Feature *sums, const Stored *matrix, const Pair *x, int64_t inputs) {
    const Register *halves = (const Register *)x;
    for (int start = 0; start < BLOCK; start += 4) {
        const Stored *weights = matrix + start * inputs;
        Register own[8] = {0};
        for (int64_t k = 0; k < inputs; k++) {
            __builtin_prefetch(weights + 4 * (inputs + k), 0, 2);  // those of the next four
#pragma GCC unroll 8
            for (int n = 0; n < 8; n++) own[n] += halves[2 * k + n % 2] * weights[n / 2 * inputs + k];
        }
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) ((Register *)(sums + start))[n] += own[n];
    }
}

static void take_head(const Feature *head, const Feature *angles, int row, int size, Stored *out) {
    for (int i = 0; i < size; i++) {
        float other = head[i < size / 2 ? i + size / 2 : i - size / 2][row];
        out[i] = angles ? head[i][row] * angles[i][row] + other * angles[size + i][row] : head[i][row];
    }
}

static void attend(Feature *head, const Feature *angles, int row, int size, const Stored *keys,
                   const Stored *values, const int32_t *path, int length) {
    Register query[MAX_HEAD / 8];
    float weights[length], highest = -INFINITY, total = 0;
    take_head(head, angles, row, size, (Stored *)query);
    for (int t = 0; t < length; t++) {
        const Register *key = (const Register *)(keys + (int64_t)path[t] * size);
        Register s = {0};
        for (int i = 0; i < size / 8; i += 2) s += query[i] * key[i] + query[i + 1] * key[i + 1];
        weights[t] = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
        highest = weights[t] > highest ? weights[t] : highest;
    }
    float scale = 1 / sqrtf(size);
    for (int t = 0; t < length; t++) total += weights[t] = expf((weights[t] - highest) * scale);
    for (int i = 0; i < size; i += 32) {
        Register sums[4] = {0};
        for (int t = 0; t < length; t++) {
            const Register *value = (const Register *)(values + (int64_t)path[t] * size + i);
            for (int n = 0; n < 4; n++) sums[n] += weights[t] * value[n];
        }
        for (int j = 0; j < 32; j++) ((float *)(head + i + j))[row] = sums[j / 8][j % 8] / total;
    }
}
