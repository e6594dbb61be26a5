// Attention over the KV pool, block by block as plan.py lays it out.
//
// The queries of a block that share a key head lie across the lanes of a vector. Both products are
// then "a stored number times a vector of queries": keys and values need no transposing, and the
// running softmax needs no sum across lanes.

#include <math.h>

#include "vectors.h"

#define DEPTH 3               // Vectors of queries at a time.
#define SUMS (REGISTERS / 4)  // Results in registers for each of them.
#define KEYS 32               // Keys at a time.
#define HIDDEN -1e30f

typedef struct {
    int32_t first_part, parts, first_key, keys, position;
} Block;
typedef struct {
    const number *data;
    long row, head;
} States;  // With their strides.

typedef struct {
    const int32_t *positions, *writes, *rows, *keys, *parts, *bounds;
    const Block *blocks;
    long window, block_count, row_count;
    long heads, key_heads, key_size, value_size;
    States query, key, value;
    number *pool, *output;
    const float *sinks;
    float *partial, *lse;  // [part][head][value size], and [part][head].
    float scale, softcap;
} Job;

INLINE long round_up(long count, long step) { return (count + step - 1) / step * step; }

INLINE void fetch(const number *from, long count) {
    for (long i = 0; i < count; i += 64 / sizeof *from) __builtin_prefetch(from + i, 0, 2);
}

typedef uint32_t __attribute__((aligned(2))) word;  // A key of odd size starts anywhere.

// Without `keep`, c[i] is the sum over j of a[i][j] * b[j]. With it, c[i] * keep plus the sum of
// a[j][i] * b[j]. Each b[j] and c[i] is `depth` vectors.
INLINE void product(floats *c, const floats *keep, const word *const *a, const words *b,
                    long results, long terms, const int depth) {
    for (long first = 0; first < results; first += SUMS, c += SUMS * depth) {
        floats sums[SUMS][DEPTH];
        UNROLL for (int i = 0; i < SUMS; i++)
            UNROLL for (int v = 0; v < depth; v++)
                sums[i][v] = keep ? c[i * depth + v] * keep[v] : splat(0);
        for (long j = 0; j < terms; j++)
            UNROLL for (int i = 0; i < SUMS; i++) {
                words stored = (keep ? a[j][first + i] : a[first + i][j]) + (words){0};
                UNROLL for (int v = 0; v < depth; v++)
                    sums[i][v] = multiply_add(sums[i][v], b[j * depth + v], stored);
            }
        UNROLL for (int i = 0; i < SUMS; i++)
            UNROLL for (int v = 0; v < depth; v++)
                c[i * depth + v] = sums[i][v];
    }
}

// Queries first to first + count of a block, counted row by row and within a row head by head.
INLINE void attend_queries(const Job *job, Block block, long key_head, long first, long count,
                           const int depth) {
    const long group = job->heads / job->key_heads, size = job->key_size, values = job->value_size;
    const long key_words = round_up(size, PER_WORD) / PER_WORD;
    const long stride = job->key_heads * (size + values);
    const int32_t *slots = job->keys + block.first_key;
    const number *pool = job->pool + key_head * (size + values);
    const uint32_t window = job->window ? job->window : INT32_MAX;
    const float scale = job->scale * LOG2_E, cap = job->softcap * LOG2_E;

    words queries[key_words * depth], weights[KEYS * depth];
    words paired[KEYS][round_up(values, 2 * LANES) / LANES];  // Each value beside the next key's.
    floats outputs[round_up(values, SUMS) * depth], scores[KEYS * depth];
    floats best[DEPTH], mass[DEPTH] = {0}, keep[DEPTH];
    ints positions[DEPTH] = {0};
    long places[DEPTH * LANES], earliest = INT32_MAX, latest = 0;
    const word *key_rows[KEYS], *value_rows[KEYS];
    memset(queries, 0, sizeof queries);
    memset(outputs, 0, sizeof outputs);
    for (int v = 0; v < depth; v++) best[v] = splat(HIDDEN);

    // Lay the queries across the lanes, while the first keys arrive.
    for (long k = 0; k < MIN(KEYS, block.keys); k++) fetch(pool + slots[k] * stride, size + values);
    for (long q = 0; q < count; q++) {
        long part = block.first_part + (first + q) / group, row = job->rows[part];
        long head = key_head * group + (first + q) % group;
        const number *query = job->query.data + row * job->query.row + head * job->query.head;
        uint32_t *lane = (uint32_t *)queries + q;
        for (long i = 0; i < size / PER_WORD; i++)
            lane[i * depth * LANES] = ((const word *)query)[i];
        if (size % PER_WORD) lane[size / PER_WORD * depth * LANES] = query[size - 1];
        positions[q / LANES][q % LANES] = job->positions[row];
        earliest = MIN(earliest, job->positions[row]);
        latest = MAX(latest, job->positions[row]);
        places[q] = part * job->heads + head;
    }

    for (long done = 0; done < block.keys; done += KEYS) {
        const long keys = MIN(KEYS, block.keys - done), pairs = round_up(keys, PER_WORD) / PER_WORD;
        for (long k = 0; k < KEYS; k++)
            key_rows[k] = (const word *)(pool + slots[done + MIN(k, keys - 1)] * stride);
        product(scores, 0, key_rows, queries, keys, key_words, depth);

        // The running softmax, in base 2: `keep` rescales what came before to the new best score.
        const int32_t start = block.position + done;
        const int hides = start + keys - 1 > earliest || latest - start >= (long)window;
        for (int v = 0; v < depth; v++) {
            floats top = best[v], sum = {0};
            for (long k = 0; k < keys; k++) {
                floats score = scores[k * depth + v] * scale;
                if (cap) score = (2 * sigmoid(score * (2 / cap)) - 1) * cap;
                // A key from the future is at a negative distance, which is huge when unsigned.
                words distance = (words)(positions[v] - start - (int32_t)k);
                if (hides) score = choose(distance < window, score, splat(HIDDEN));
                top = larger(top, scores[k * depth + v] = score);
            }
            for (long p = 0, k = 0; p < pairs; p++, k += PER_WORD) {
                floats one = fading(scores[k * depth + v] - top), next = {0};
                if (PER_WORD == 2 && k + 1 < keys) next = fading(scores[(k + 1) * depth + v] - top);
                weights[p * depth + v] = pair(one, next);
                sum += one + next;
            }
            keep[v] = fading(best[v] - top);
            mass[v] = mass[v] * keep[v] + sum;
            best[v] = top;
        }

        // Weigh the values, while the next keys arrive.
        for (long p = 0; p < pairs; p++) {
            const number *one = (const number *)key_rows[p * PER_WORD] + size;
            const number *next = (const number *)key_rows[p * PER_WORD + PER_WORD - 1] + size;
            for (long i = 0; i < values; i += LANES)
                paired[p][i / LANES] = pair(load(one + i, values - i), load(next + i, values - i));
            value_rows[p] = (const word *)paired[p];
            for (long k = done + KEYS + p * PER_WORD, end = MIN(k + PER_WORD, block.keys); k < end;
                 k++)
                fetch(pool + slots[k] * stride, size + values);
        }
        product(outputs, keep, value_rows, weights, values, pairs, depth);
    }

    for (long q = 0; q < count; q++) {
        const float *lane = (float *)outputs + q, total = mass[q / LANES][q % LANES],
                    share = 1 / total;
        for (long d = 0; d < values; d++)
            job->partial[places[q] * values + d] = lane[d * depth * LANES] * share;
        job->lse[places[q]] = best[q / LANES][q % LANES] / LOG2_E + logf(total);
    }
}

static void attend_block(const Job *job, Block block, long key_head) {
    const long queries = block.parts * (job->heads / job->key_heads);
    for (long first = 0; first < queries; first += DEPTH * LANES) {
        const long count = MIN(DEPTH * LANES, queries - first);
        if (count <= LANES) attend_queries(job, block, key_head, first, count, 1);
        else if (count <= 2 * LANES) attend_queries(job, block, key_head, first, count, 2);
        else attend_queries(job, block, key_head, first, count, 3);
    }
}

static void remember(const Job *job, long row) {
    for (long head = 0; head < job->key_heads; head++) {
        long place = job->writes[row] * job->key_heads + head;
        number *to = job->pool + place * (job->key_size + job->value_size);
        const States *k = &job->key, *v = &job->value;
        memcpy(to, k->data + row * k->row + head * k->head, job->key_size * sizeof *to);
        memcpy(to + job->key_size, v->data + row * v->row + head * v->head,
               job->value_size * sizeof *to);
    }
}

static void merge(const Job *job, long row, long head) {
    const int32_t *parts = job->parts + job->bounds[row];
    const long count = job->bounds[row + 1] - job->bounds[row], size = job->value_size;
    const float sink = job->sinks ? job->sinks[head] : -INFINITY;
    float top = sink;
    for (long p = 0; p < count; p++) top = fmaxf(top, job->lse[parts[p] * job->heads + head]);

    floats sums[round_up(size, LANES) / LANES];
    memset(sums, 0, sizeof sums);
    float all = job->sinks ? expf(sink - top) : 0;
    for (long p = 0; p < count; p++) {
        const long place = parts[p] * job->heads + head;
        const float weight = expf(job->lse[place] - top), *partial = job->partial + place * size;
#pragma omp simd
        for (long d = 0; d < size; d++) ((float *)sums)[d] += weight * partial[d];
        all += weight;
    }
    number *output = job->output + (row * job->heads + head) * size;
    for (long i = 0; i < size; i += LANES) store(output + i, sums[i / LANES] / all, size - i);
}

void attend(const Job *job) {
#pragma omp parallel
    {
#pragma omp for
        for (long row = 0; row < job->row_count; row++) remember(job, row);
#pragma omp for schedule(dynamic)
        for (long item = 0; item < job->block_count * job->key_heads; item++)
            attend_block(job, job->blocks[item / job->key_heads], item % job->key_heads);
#pragma omp for nowait
        for (long item = 0; item < job->row_count * job->heads; item++)
            merge(job, item / job->heads, item % job->heads);
    }
}
