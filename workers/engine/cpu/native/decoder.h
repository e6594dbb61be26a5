// A whole step of the decoder that decoder.py describes, from tokens to logits.
//
// States between the products are fp32. Only a product's operand, the queries and the cache are
// narrower, and only for a bf16 model or int8 weights.

typedef struct {
    const float *weight;  // Null where a layer has no such norm.
    float epsilon;
} Norm;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Projection qkv, out, gate_up, down;
    number *pool;
    long plan, rotates;  // `plan` is an index into the step's plans.
    float scale;
} Layer;

typedef struct {
    Matrix embedding;
    Projection head;
    Norm norm;
    const Layer *layers;
    const float *frequencies;
    long layer_count, heads, key_heads, head_size, pairs, is_gelu;
    float embedding_scale, residual_scale, logit_scale, rope_scale;
} Decoder;

typedef struct {
    const Decoder *decoder;
    const Plan *plans;
    const int32_t *tokens, *outputs;
    long rows, output_count, width;  // `width` is the most that any projection gives a row.
    float *hidden, *states, *turns, *partial, *lse, *logits;
    number *queries;
    Operand operand;
} Step;

static void normalise(const Norm *norm, const float *x, float *y, long size) {
    floats squares = {0};
    for (long i = 0; i < size; i += LANES) {
        const floats value = load_floats(x + i, size - i);
        squares += value * value;
    }
    const float scale = 1 / sqrtf(total(squares) / size + norm->epsilon);
    for (long i = 0; i < size; i += LANES) {
        const floats weight = load_floats(norm->weight + i, size - i);
        store_floats(y + i, load_floats(x + i, size - i) * scale * weight, size - i);
    }
}

// Entries i and pairs + i turn together. `turns` has the cosines, and then the sines.
static void rotate(float *head, const float *turns, long pairs) {
    for (long i = 0; i < pairs; i += LANES) {
        const long left = pairs - i;
        const floats cos = load_floats(turns + i, left), sin = load_floats(turns + pairs + i, left);
        const floats low = load_floats(head + i, left), high = load_floats(head + pairs + i, left);
        store_floats(head + i, low * cos - high * sin, left);
        store_floats(head + pairs + i, high * cos + low * sin, left);
    }
}

// The row holds gates and then values. Their products replace the gates.
static void activate(float *row, long size, long is_gelu) {
    for (long i = 0; i < size; i += LANES) {
        const floats gate = load_floats(row + i, size - i);
        const floats bent = is_gelu ? 1.5957691216f * gate * (1 + 0.044715f * gate * gate) : gate;
        store_floats(row + i, gate * sigmoid(bent) * load_floats(row + size + i, size - i),
                     size - i);
    }
}

static void embed(const Step *step, long row) {
    const Decoder *decoder = step->decoder;
    const long size = decoder->embedding.inputs, pairs = decoder->pairs;
    float *hidden = step->hidden + row * size, *turns = step->turns + 2 * row * pairs;
    read_row(&decoder->embedding, step->tokens[row], hidden);
    for (long i = 0; i < size; i++) hidden[i] *= decoder->embedding_scale;
    for (long i = 0; i < pairs; i++) {
        const float angle = step->plans[0].positions[row] * decoder->frequencies[i];
        turns[i] = cosf(angle) * decoder->rope_scale;
        turns[pairs + i] = sinf(angle) * decoder->rope_scale;
    }
}

// The projection of the normed hidden states of `rows`, or of all rows if that is null.
static void project_normed(Member *me, const Step *step, const Norm *norm,
                           const Projection *projection, const int32_t *rows, long count,
                           Target to) {
    const long size = step->decoder->embedding.inputs;
    SHARE(row, count) {
        float normed[size];
        normalise(norm, step->hidden + (rows ? rows[row] : row) * size, normed, size);
        prepare(&step->operand, row, normed, projection->parts);
    }
    project(me, projection, &step->operand, count, to);
}

// Sends a row's queries on to attention, and its keys and values into the cache.
static void split_heads(const Step *step, const Layer *layer, const Attention *job, long row) {
    const Decoder *decoder = step->decoder;
    const long size = decoder->head_size, slot = job->plan.slot_mapping[row];
    float *head = step->states + row * step->width;
    for (long nth = 0; nth < job->heads + job->key_heads; nth++, head += size) {
        const int is_key = nth >= job->heads;
        const Norm *norm = is_key ? &layer->key_norm : &layer->query_norm;
        // Rounded as transformers rounds them. Under Qwen2's large biases that decides the scores.
        for (long i = 0; i < size && PER_WORD == 2; i += LANES)
            store_floats(head + i, widen(narrow(load_floats(head + i, size - i))), size - i);
        if (norm->weight) normalise(norm, head, head, size);
        if (layer->rotates) rotate(head, step->turns + 2 * row * decoder->pairs, decoder->pairs);
        if (is_key) {
            number *to = cached(job, slot, nth - job->heads);
            store_row(to, head, size);
            store_row(to + size, head + job->key_heads * size, size);
        } else {
            store_row(step->queries + (row * job->heads + nth) * size, head, size);
        }
    }
}

static void run_layer(Member *me, const Step *step, const Layer *layer) {
    const Decoder *decoder = step->decoder;
    const long rows = step->rows, size = decoder->head_size;
    const Target states = {step->states, step->width, 1, 0};
    const Target residual = {step->hidden, decoder->embedding.inputs, decoder->residual_scale, 1};
    const Attention job = {step->plans[layer->plan], decoder->heads, decoder->key_heads, size, size,
                           step->queries, layer->pool, 0, step->partial, step->lse, layer->scale};

    project_normed(me, step, &layer->attention_norm, &layer->qkv, 0, rows, states);
    SHARE(row, rows) split_heads(step, layer, &job, row);
    attend_blocks(me, &job);
    SHARE(row, rows) {
        float *attended = step->states + row * step->width;
        merge(&job, row, attended);
        prepare(&step->operand, row, attended, layer->out.parts);
    }
    project(me, &layer->out, &step->operand, rows, residual);

    project_normed(me, step, &layer->mlp_norm, &layer->gate_up, 0, rows, states);
    SHARE(row, rows) {
        float *gated = step->states + row * step->width;
        activate(gated, layer->down.parts[0].inputs, decoder->is_gelu);
        prepare(&step->operand, row, gated, layer->down.parts);
    }
    project(me, &layer->down, &step->operand, rows, residual);
}

static void decode(Member *me, const void *job) {
    const Step *step = job;
    const Decoder *decoder = step->decoder;
    SHARE(row, step->rows) embed(step, row);
    for (long layer = 0; layer < decoder->layer_count; layer++)
        run_layer(me, step, decoder->layers + layer);
    const Target logits = {step->logits, decoder->head.parts[0].outputs, decoder->logit_scale, 0};
    project_normed(me, step, &decoder->norm, &decoder->head, step->outputs, step->output_count,
                   logits);
}
