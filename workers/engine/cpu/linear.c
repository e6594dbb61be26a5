// A linear layer on weights that were packed once, and the small operations around it.
//
// Weights lie in panels of COLUMNS outputs, as [panel][input word][column], so that a panel is read
// front to back. While one is used for all rows the next is fetched, so that small batches run at
// the speed of memory and large ones at that of arithmetic. A row's result does not depend on the
// other rows.

#include <math.h>

#include "vectors.h"

#define WIDTH 2
#define COLUMNS (WIDTH * LANES)
#define ROWS (REGISTERS == 32 ? 8 : 6)
#define FEW 16  // Rows for which waking other threads costs more than it saves.

long panel_columns(void) { return COLUMNS; }

typedef struct {
    const words *panel;
    const number *bias;
    long depth, outputs, columns_left, ahead_step;
} Panel;

INLINE void tile(const Panel *p, const uint32_t *x, number *y, const char *ahead, const int rows) {
    floats sums[ROWS][WIDTH] = {0};
    const long depth = p->depth, step = p->ahead_step;
    const words *weights = p->panel;
    for (long k = 0; k < depth; k++, weights += WIDTH, ahead += WIDTH * step) {
        UNROLL for (int v = 0; v < WIDTH; v++) __builtin_prefetch(ahead + v * step, 0, 2);
        UNROLL for (int r = 0; r < rows; r++) {
            words input = x[r * depth + k] + (words){0};
            UNROLL for (int v = 0; v < WIDTH; v++)
                sums[r][v] = multiply_add(sums[r][v], weights[v], input);
        }
    }
    UNROLL for (int v = 0; v < WIDTH; v++) {
        long left = p->columns_left - v * LANES;
        if (left <= 0) break;
        floats bias = p->bias ? load(p->bias + v * LANES, left) : splat(0);
        UNROLL for (int r = 0; r < rows; r++)
            store(y + r * p->outputs + v * LANES, sums[r][v] + bias, left);
    }
}

void linear(const uint32_t *x, const words *packed, const number *bias, number *y, long rows,
            long depth, long outputs) {
    const long tiles = (rows + ROWS - 1) / ROWS;
#pragma omp parallel for schedule(static)
    for (long column = 0; column < outputs; column += COLUMNS) {
        const Panel p = {packed + column / LANES * depth,
                         bias ? bias + column : 0,
                         depth,
                         outputs,
                         outputs - column,
                         (sizeof(words) + tiles - 1) / tiles};
        const char *ahead = (const char *)(p.panel + depth * WIDTH);
        for (long row = 0; row < rows; row += ROWS, ahead += depth * WIDTH * p.ahead_step) {
            // Each height is a constant, with code of its own.
#define TILE(n) \
    case n: tile(&p, x + row * depth, y + row * outputs + column, ahead, MIN(n, ROWS)); break
            switch (MIN(rows - row, ROWS)) {
                TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); TILE(7); TILE(8);
            }
        }
    }
}

void rms_norm(const number *x, const number *weight, number *y, long rows, long size,
              float epsilon) {
#pragma omp parallel for if (rows > FEW)
    for (long row = 0; row < rows; row++) {
        const number *in = x + row * size;
        floats squares = {0};
        for (long i = 0; i < size; i += LANES) {
            floats value = load(in + i, size - i);
            squares += value * value;
        }
        float scale = 1 / sqrtf(total(squares) / size + epsilon);
        for (long i = 0; i < size; i += LANES)
            store(y + row * size + i, load(in + i, size - i) * scale * load(weight + i, size - i),
                  size - i);
    }
}

// Each row of x is a gate and then a value; y is silu(gate) * value.
void gate(const number *x, number *y, long rows, long size) {
#pragma omp parallel for if (rows > FEW)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < size; i += LANES) {
            const number *in = x + 2 * row * size + i;
            floats g = load(in, size - i);
            store(y + row * size + i, g * sigmoid(g) * load(in + size, size - i),
                  size - i);
        }
}

// Rotary positions, in place, on the first heads of each row. A head's halves form the pairs.
void rotate(number *x, const number *cos, const number *sin, long rows, long stride, long heads,
            long size) {
    const long half = size / 2;
#pragma omp parallel for if (rows > FEW)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < half; i += LANES) {
            floats c = load(cos + row * size + i, half - i),
                   s = load(sin + row * size + i, half - i);
            for (long head = 0; head < heads; head++) {
                number *at = x + row * stride + head * size + i;
                floats first = load(at, half - i), second = load(at + half, half - i);
                store(at, first * c - second * s, half - i);
                store(at + half, second * c + first * s, half - i);
            }
        }
}
