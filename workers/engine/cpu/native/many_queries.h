// Attention for many queries, as in a prefill or on a prefix that samples share.
//
// The queries of a block that share a key head lie across the lanes of a vector. Both products are
// then "a stored number times a vector of queries": keys and values need no transposing, and the
// running softmax needs no sum across lanes.

#define DEPTH 3               // Vectors of queries at a time.
#define SUMS (REGISTERS / 4)  // Results in registers for each of them.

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

INLINE void attend_many(const Attention *job, Block block, long key_head, long first, long count,
                        const int depth) {
    const long size = job->key_size, values = job->value_size;
    const long key_words = round_up(size, PER_WORD) / PER_WORD;
    const int32_t *slots = job->plan.keys + block.first_key;
    const uint32_t window = job->plan.window ? job->plan.window : INT32_MAX;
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
    for (long k = 0; k < MIN(KEYS, block.keys); k++) fetch_slot(job, slots[k], key_head);
    for (long q = 0; q < count; q++) {
        const Query found = find_query(job, block, key_head, first + q);
        const number *query = found.entries;
        uint32_t *lane = (uint32_t *)queries + q;
        for (long i = 0; i < size / PER_WORD; i++)
            lane[i * depth * LANES] = ((const word *)query)[i];
        if (size % PER_WORD) lane[size / PER_WORD * depth * LANES] = query[size - 1];
        positions[q / LANES][q % LANES] = found.position;
        earliest = MIN(earliest, found.position);
        latest = MAX(latest, found.position);
        places[q] = found.place;
    }

    for (long done = 0; done < block.keys; done += KEYS) {
        const long keys = MIN(KEYS, block.keys - done), pairs = round_up(keys, PER_WORD) / PER_WORD;
        for (long k = 0; k < KEYS; k++)
            key_rows[k] = (const word *)cached(job, slots[done + MIN(k, keys - 1)], key_head);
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
                fetch_slot(job, slots[k], key_head);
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

static void attend_many_queries(const Attention *job, Block block, long key_head, long queries) {
    for (long first = 0; first < queries; first += DEPTH * LANES) {
        const long count = MIN(DEPTH * LANES, queries - first);
        if (count <= LANES) attend_many(job, block, key_head, first, count, 1);
        else if (count <= 2 * LANES) attend_many(job, block, key_head, first, count, 2);
        else attend_many(job, block, key_head, first, count, 3);
    }
}
