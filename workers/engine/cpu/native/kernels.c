// What Python calls. structs.py mirrors the structures, and each header has one part of the work.
//
// A described decoder runs whole, in `run_step`. Any other model runs in PyTorch, and calls
// `run_linear` and `run_attention` for its two heavy parts.

#include <math.h>

#include "vectors.h"

#include "team.h"

#include "attention.h"
#include "linear.h"

#include "decoder.h"

long panel_columns(void) { return COLUMNS; }

void run_step(long threads, const Step *step) { run_team(threads, decode, step); }

typedef struct {
    Projection projection;
    Operand operand;
    const number *x;
    number *y;
    float *sums;
    long rows;
} LinearCall;

static void multiply(Member *me, const void *job) {
    const LinearCall *call = job;
    const Matrix *matrix = call->projection.parts;
    const long inputs = matrix->inputs, outputs = matrix->outputs;
    SHARE(row, call->rows) {
        float wide[inputs];
        for (long i = 0; i < inputs; i += LANES)
            store_floats(wide + i, load(call->x + row * inputs + i, inputs - i), inputs - i);
        prepare(&call->operand, row, wide, matrix);
    }
    project(me, &call->projection, &call->operand, call->rows, (Target){call->sums, outputs, 1, 0});
    SHARE(row, (void *)call->y == call->sums ? 0 : call->rows)
        store_row(call->y + row * outputs, call->sums + row * outputs, outputs);
}

void run_linear(long threads, const LinearCall *call) { run_team(threads, multiply, call); }

typedef struct {
    Attention attention;
    const number *keys, *values;  // [row][key head][size]
    number *output;
    long rows;
} AttentionCall;

static void attend(Member *me, const void *job) {
    const AttentionCall *call = job;
    const Attention *attention = &call->attention;
    const long heads = attention->key_heads, key = attention->key_size;
    const long value = attention->value_size, width = attention->heads * value;
    SHARE(row, call->rows) for (long head = 0; head < heads; head++) {
        number *to = cached(attention, attention->plan.slot_mapping[row], head);
        memcpy(to, call->keys + (row * heads + head) * key, key * sizeof *to);
        memcpy(to + key, call->values + (row * heads + head) * value, value * sizeof *to);
    }
    attend_blocks(me, attention);
    SHARE(row, call->rows) {
        float merged[width];
        merge(attention, row, merged);
        store_row(call->output + row * width, merged, width);
    }
}

void run_attention(long threads, const AttentionCall *call) { run_team(threads, attend, call); }
