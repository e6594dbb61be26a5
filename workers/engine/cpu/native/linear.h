// Products with weights that matrix.py has packed.
//
// Weights lie in panels of COLUMNS outputs, so that a panel is read front to back. Within a panel,
// a step holds one or two inputs' weights for every column:
//
//   WIDE     one fp32 weight
//   HALVED   two bf16 weights
//   BYTES    two int8 weights. After the steps of each GROUP inputs come their fp32 scales.
//
// While one panel is used for all rows the next is fetched, so that small batches run at the speed
// of memory and large ones at that of arithmetic. A row's result does not depend on other rows.

#define WIDTH 2
#define COLUMNS (WIDTH * LANES)
#define ROWS (REGISTERS == 32 ? 8 : 6)
#define GROUP 64
#define NEAR 3072  // How many bytes ahead to fetch when a panel is read only once.

enum { WIDE, HALVED, BYTES };

typedef struct {
    const char *panels;
    const float *bias;
    long kind, inputs, outputs, panel_bytes;
} Matrix;

// Matrices that read the same input, and whose outputs lie side by side.
typedef struct {
    Matrix parts[3];
    long count;
} Projection;

// A product's input, in the form that its weights want. Each row begins with its own scale.
typedef struct {
    uint32_t *data;
    long stride;  // In words. It has room for a row of fp32, filled up to a whole group.
} Operand;
#define HEADER 16

// What becomes of a product: y = scale * product, or y += scale * product.
typedef struct {
    float *y;
    long stride;
    float scale;
    int adds;
} Target;

static void prepare(const Operand *operand, long row, const float *x, const Matrix *matrix) {
    uint32_t *header = operand->data + row * operand->stride, *to = header + HEADER;
    const long size = matrix->inputs, padded = round_up(size, GROUP);
    float scale = 1;
    if (matrix->kind == BYTES) {  // 16-bit integers, of which the largest is 32767.
        floats top = {0}, poison = {0};
        for (long i = 0; i < size; i += LANES) {
            floats value = load_floats(x + i, size - i);
            top = larger(top, larger(value, -value));
            poison += value * 0;  // NaN, unless all are finite.
        }
        scale = MAX(largest(top), 1e-30f) / 32767 + total(poison);
        for (long i = 0; i < padded; i += LANES) {
            floats value = load_floats(x + i, MAX(0, size - i)) * (1 / scale);
            halves rounded = __builtin_convertvector((words)(value + ROUNDER), halves);
            memcpy((uint16_t *)to + i, &rounded, sizeof rounded);
        }
    } else if (matrix->kind == HALVED && MULTIPLIES_PAIRS) {
        for (long i = 0; i < padded; i += LANES)
            store((number *)to + i, load_floats(x + i, MAX(0, size - i)), LANES);
    } else {
        memcpy(to, x, size * sizeof *x);
        memset(to + size, 0, (padded - size) * sizeof *x);
    }
    memcpy(header, &scale, sizeof scale);
}

// One panel against up to ROWS rows. Each step also fetches `pace` bytes from `ahead`.
typedef struct {
    const char *panel, *ahead;
    const uint32_t *x;
    long stride, inputs, pace;
} Tile;

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < WIDTH; v++)

INLINE void fetch_step(const char **ahead, long pace, const long bytes) {
    UNROLL for (int line = 0; line < (bytes + 63) / 64; line++)
        __builtin_prefetch(*ahead + line * 64, 0, 2);
    *ahead += pace;
}

INLINE void sum_words(floats sums[][WIDTH], Tile t, const int rows, const int kind) {
    const words *weights = (const words *)t.panel;
    for (long k = 0, steps = kind == WIDE ? t.inputs : (t.inputs + 1) / 2; k < steps; k++) {
        fetch_step(&t.ahead, t.pace, WIDTH * sizeof(words));
        EACH_ROW {
            const words input = t.x[r * t.stride + k] + (words){0};
            EACH_VECTOR if (kind == WIDE) sums[r][v] += (floats)weights[v] * (floats)input;
            else sums[r][v] = multiply_add(sums[r][v], weights[v], input);
        }
        weights += WIDTH;
    }
}

// bf16 weights against fp32 inputs. The weights are widened in registers, which loses nothing.
INLINE void sum_widened(floats sums[][WIDTH], Tile t, const int rows) {
    const words *weights = (const words *)t.panel;
    const int lone = rows == 1;  // Its odd inputs get sums of their own, or each would wait.
    for (long k = 0; k < t.inputs; k += 2, weights += WIDTH) {
        fetch_step(&t.ahead, t.pace, WIDTH * sizeof(words));
        UNROLL for (int odd = 0; odd < 2; odd++) {
            floats wide[WIDTH];
            EACH_VECTOR wide[v] = (floats)(odd ? weights[v] & 0xFFFF0000 : weights[v] << 16);
            EACH_ROW {
                const floats input = (floats)(t.x[r * t.stride + k + odd] + (words){0});
                EACH_VECTOR sums[r + (lone & odd)][v] += wide[v] * input;
            }
        }
    }
    if (lone) EACH_VECTOR sums[0][v] += sums[1][v];
}

INLINE void sum_bytes(floats sums[][WIDTH], Tile t, const int rows) {
    for (long first = 0; first < t.inputs; first += GROUP, t.x += GROUP / 2) {
        ints exact[ROWS][WIDTH] = {0};
        for (long k = 0; k < GROUP / 2; k++, t.panel += 2 * COLUMNS) {
            fetch_step(&t.ahead, t.pace, 2 * COLUMNS);
            words weights[WIDTH];
            EACH_VECTOR weights[v] = widen_bytes(t.panel + 2 * LANES * v);
            EACH_ROW {
                const words input = t.x[r * t.stride + k] + (words){0};
                EACH_VECTOR exact[r][v] = multiply_add_shorts(exact[r][v], weights[v], input);
            }
        }
        fetch_step(&t.ahead, 2 * t.pace, 4 * COLUMNS);
        const floats *scales = (const floats *)t.panel;
        EACH_ROW EACH_VECTOR sums[r][v] += __builtin_convertvector(exact[r][v], floats) * scales[v];
        t.panel += 4 * COLUMNS;
    }
}

INLINE void tile(const Matrix *matrix, Tile t, long column, Target to, const int rows) {
    floats sums[ROWS][WIDTH] = {0};
    if (matrix->kind == BYTES) sum_bytes(sums, t, rows);
    else if (matrix->kind == WIDE) sum_words(sums, t, rows, WIDE);
    else if (MULTIPLIES_PAIRS) sum_words(sums, t, rows, HALVED);
    else sum_widened(sums, t, rows);

    EACH_VECTOR {
        const long first = column + v * LANES, left = matrix->outputs - first;
        if (left <= 0) break;
        const floats bias = matrix->bias ? load_floats(matrix->bias + first, left) : splat(0);
        EACH_ROW {
            float *y = to.y + r * to.stride + first;
            const float scale = *(const float *)(t.x + r * t.stride - HEADER);
            const floats before = to.adds ? load_floats(y, left) : splat(0);
            store_floats(y, before + (sums[r][v] * scale + bias) * to.scale, left);
        }
    }
}

static void multiply_panel(const Matrix *matrix, long index, const Operand *x, long rows,
                           Target to) {
    const long tiles = (rows + ROWS - 1) / ROWS, bytes = matrix->panel_bytes;
    const long step = (matrix->kind == BYTES ? 2 : 4) * COLUMNS;
    Tile t = {matrix->panels + index * bytes, 0, x->data + HEADER, x->stride, matrix->inputs,
              (step + tiles - 1) / tiles};
    t.ahead = t.panel + (tiles == 1 ? NEAR : bytes);
    for (long left = tiles, height; left; left--, rows -= height) {
        // The rows are split evenly. Each height is a constant, with code of its own.
#define TILE(n) \
    case n: tile(matrix, t, index * COLUMNS, to, MIN(n, ROWS)); break
        switch (height = (rows + left - 1) / left) {
            TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); TILE(7); TILE(8);
        }
        t.x += height * t.stride, to.y += height * to.stride, t.ahead += bytes / tiles;
    }
}

INLINE long panel_count(const Matrix *matrix) { return (matrix->outputs + COLUMNS - 1) / COLUMNS; }

static void project(Member *me, const Projection *projection, const Operand *x, long rows,
                    Target to) {
    long panels = 0;
    for (long part = 0; part < projection->count; part++)
        panels += panel_count(&projection->parts[part]);
    SHARE(index, rows ? panels : 0) {
        const Matrix *matrix = projection->parts;
        Target part = to;
        for (; index >= panel_count(matrix); matrix++)
            index -= panel_count(matrix), part.y += matrix->outputs;
        multiply_panel(matrix, index, x, rows, part);
    }
}

// One output's weights, which is how an embedding is read. No embedding is quantised.
static void read_row(const Matrix *matrix, long output, float *to) {
    const char *panel = matrix->panels + output / COLUMNS * matrix->panel_bytes;
    const long column = output % COLUMNS;
    for (long k = 0; k < matrix->inputs; k++) {
        if (matrix->kind == WIDE) {
            to[k] = ((const float *)panel)[k * COLUMNS + column];
        } else {
            const uint16_t half = ((const uint16_t *)panel)[(k / 2 * COLUMNS + column) * 2 + k % 2];
            memcpy(to + k, &(uint32_t){(uint32_t)half << 16}, sizeof *to);
        }
    }
}
