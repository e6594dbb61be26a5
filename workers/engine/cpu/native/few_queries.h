// Attention for a few queries, as a row has against its own keys in a long answer.
//
// So few queries would leave most lanes idle if they lay across them. Here the lanes hold a head's
// entries while products are summed, and then keys for the softmax. This reads the cache as fast as
// memory gives it, with or without grouped heads.

#define FEW 4  // Queries at a time.
#define ENTRIES (LANES * PER_WORD)

INLINE int suits_few_queries(const Attention *job, long queries) {
    const int whole_vectors = job->key_size % ENTRIES == 0 && job->value_size % ENTRIES == 0;
    return queries <= LANES / 2 && whole_vectors && !job->softcap;
}

INLINE words load_words(const number *from) {
    words loaded;
    memcpy(&loaded, from, sizeof loaded);
    return loaded;
}

// The products of one query with LANES keys.
INLINE floats score_keys(const number *query, const number *const *keys, long size) {
    floats sums[LANES] = {0};
    for (long i = 0; i < size; i += ENTRIES) {
        const words entries = load_words(query + i);
        UNROLL for (int k = 0; k < LANES; k++)
            sums[k] = multiply_add(sums[k], load_words(keys[k] + i), entries);
    }
    return totals(sums);
}

// outputs = outputs * keep + weights . values. Of bf16, a vector of even entries comes before the
// vector of their odd neighbours.
INLINE void weigh_values(floats *outputs, const float *keep, const floats *weights,
                         const number *const *keys, long offset, long size, const int count) {
    for (long i = 0; i < size; i += ENTRIES) {
        floats sums[FEW][PER_WORD], *place = outputs + i / LANES;
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int odd = 0; odd < PER_WORD; odd++)
                sums[q][odd] = place[q * size / LANES + odd] * keep[q];
        UNROLL for (int k = 0; k < LANES; k++) {
            const words both = load_words(keys[k] + offset + i);
            UNROLL for (int odd = 0; odd < PER_WORD; odd++) {
                const words wide = PER_WORD == 1 ? both : odd ? both & 0xFFFF0000 : both << 16;
                UNROLL for (int q = 0; q < count; q++)
                    sums[q][odd] += (floats)wide * ((const float *)(weights + q))[k];
            }
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int odd = 0; odd < PER_WORD; odd++)
                place[q * size / LANES + odd] = sums[q][odd];
    }
}

INLINE void attend_few(const Attention *job, Block block, long key_head, long first,
                       const int count) {
    const long size = job->key_size, values = job->value_size;
    const int32_t *slots = job->plan.keys + block.first_key;
    const uint32_t window = job->plan.window ? job->plan.window : INT32_MAX;
    Query queries[FEW];
    floats outputs[FEW * values / LANES], mass[FEW] = {0}, weights[FEW];
    float best[FEW], keep[FEW];
    memset(outputs, 0, sizeof outputs);
    for (int q = 0; q < count; q++) {
        queries[q] = find_query(job, block, key_head, first + q);
        best[q] = HIDDEN;
    }

    for (long k = 0; k < MIN(KEYS, block.keys); k++) fetch_slot(job, slots[k], key_head);
    for (long done = 0; done < block.keys; done += LANES) {
        const number *keys[LANES];
        for (long k = 0; k < LANES; k++) {
            keys[k] = cached(job, slots[MIN(done + k, block.keys - 1)], key_head);
            if (done + k + KEYS < block.keys) fetch_slot(job, slots[done + k + KEYS], key_head);
        }
        const ints nth = (ints){LANE_NUMBERS} + (int32_t)done;
        for (int q = 0; q < count; q++) {
            const words distance = (words)(queries[q].position - block.position - nth);
            floats scores = score_keys(queries[q].entries, keys, size) * (job->scale * LOG2_E);
            scores = choose((distance < window) & (nth < block.keys), scores, splat(HIDDEN));
            const float top = MAX(best[q], largest(scores));
            keep[q] = top == best[q] ? 1 : exp2f(best[q] - top);
            weights[q] = fading(scores - top);
            mass[q] = mass[q] * keep[q] + weights[q];
            best[q] = top;
        }
        weigh_values(outputs, keep, weights, keys, size, values, count);
    }

    for (int q = 0; q < count; q++) {
        const float sum = total(mass[q]), share = 1 / sum, *from = (float *)outputs + q * values;
        float *to = job->partial + queries[q].place * values;
        for (long i = 0; i < values; i += ENTRIES)
            UNROLL for (int d = 0; d < ENTRIES; d++)
                to[i + d] = from[i + d % PER_WORD * LANES + d / PER_WORD] * share;
        job->lse[queries[q].place] = best[q] / LOG2_E + logf(sum);
    }
}

static void attend_few_queries(const Attention *job, Block block, long key_head, long queries) {
    for (long first = 0; first < queries; first += FEW) switch (MIN(FEW, queries - first)) {
        case 1: attend_few(job, block, key_head, first, 1); break;
        case 2: attend_few(job, block, key_head, first, 2); break;
        case 3: attend_few(job, block, key_head, first, 3); break;
        case 4: attend_few(job, block, key_head, first, 4); break;
    }
}
