// Attention over the KV pool, block by block as plan.py lays it out.
//
// The pool is [page][key head][slot of the page][key and value], so that one head's keys are read
// in runs. Each block leaves a partial result for each of its queries, and `merge` joins them.

#define PAGE 16
#define KEYS 32  // Keys at a time, and how far ahead keys are fetched.
#define HIDDEN -1e30f

typedef struct {
    int32_t first_part, parts, first_key, keys, position;
} Block;

typedef struct {
    const int32_t *positions, *slot_mapping, *rows, *keys, *parts, *bounds;
    const Block *blocks;
    long window, block_count;
} Plan;

typedef struct {
    Plan plan;
    long heads, key_heads, key_size, value_size;
    const number *queries;  // [row][head][key size]
    number *pool;
    const float *sinks;
    float *partial, *lse;  // [part][head][value size], and [part][head].
    float scale, softcap;
} Attention;

typedef struct {
    const number *entries;
    long place;  // In `lse`.
    int32_t position;
} Query;

INLINE number *cached(const Attention *job, uint32_t slot, long key_head) {
    const long place = (slot / PAGE * job->key_heads + key_head) * PAGE + slot % PAGE;
    return job->pool + place * (job->key_size + job->value_size);
}

INLINE void fetch_slot(const Attention *job, uint32_t slot, long key_head) {
    const number *from = cached(job, slot, key_head);
    for (long i = 0; i < job->key_size + job->value_size; i += 64 / sizeof *from)
        __builtin_prefetch(from + i, 0, 2);
}

// A block's queries for one key head are counted row by row, and within a row head by head.
INLINE Query find_query(const Attention *job, Block block, long key_head, long nth) {
    const long group = job->heads / job->key_heads, head = key_head * group + nth % group;
    const long part = block.first_part + nth / group, row = job->plan.rows[part];
    return (Query){job->queries + (row * job->heads + head) * job->key_size,
                   part * job->heads + head, job->plan.positions[row]};
}

#include "few_queries.h"
#include "many_queries.h"

static void attend_blocks(Member *me, const Attention *job) {
    SHARE(item, job->plan.block_count * job->key_heads) {
        const Block block = job->plan.blocks[item / job->key_heads];
        const long queries = block.parts * (job->heads / job->key_heads);
        const long key_head = item % job->key_heads;
        if (suits_few_queries(job, queries)) attend_few_queries(job, block, key_head, queries);
        else attend_many_queries(job, block, key_head, queries);
    }
}

// A row's result for every head.
static void merge(const Attention *job, long row, float *output) {
    const int32_t *parts = job->plan.parts + job->plan.bounds[row];
    const long count = job->plan.bounds[row + 1] - job->plan.bounds[row], size = job->value_size;
    for (long head = 0; head < job->heads; head++, output += size) {
        const float sink = job->sinks ? job->sinks[head] : -INFINITY;
        float top = sink, weights[count];
        for (long p = 0; p < count; p++) top = MAX(top, job->lse[parts[p] * job->heads + head]);
        float all = job->sinks ? expf(sink - top) : 0;
        for (long p = 0; p < count; p++)
            all += weights[p] = expf(job->lse[parts[p] * job->heads + head] - top);
        for (long i = 0; i < size; i += LANES) {
            floats sum = {0};
            for (long p = 0; p < count; p++) {
                const float *partial = job->partial + (parts[p] * job->heads + head) * size;
                sum += weights[p] * load_floats(partial + i, size - i);
            }
            store_floats(output + i, sum * (1 / all), size - i);
        }
    }
}
