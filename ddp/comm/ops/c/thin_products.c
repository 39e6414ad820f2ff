/* PowerSGD's products of a large matrix with factors of a few rows, each in one pass over memory.
 * ddp/sync/averaging/thin_products.py says what each computes. `rank` is a factor's number of rows. */
#include "loops.h"

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define TERMS 4  /* how many rows of a factor one loop takes */
#define BLOCK_ROWS 64
#define LANES 32 /* partial sums of a dot product, which a compiler may not reorder by itself */

/* target = (base + more) + the sum of factors[k * gap] * (row k of rows), added in that order.
 * `base` and `more` may be NULL. It takes at most TERMS terms. */
INLINE void add_some(float *target, const float *base, const float *more, const float *factors,
                     int64_t gap, const float *restrict rows, int terms, int64_t columns) {
    float factor[TERMS];
    for (int k = 0; k < terms; k++) factor[k] = factors[k * gap];
#pragma GCC ivdep
    for (int64_t j = 0; j < columns; j++) {
        float sum = factor[0] * rows[j];
        if (base) sum += more ? base[j] + more[j] : base[j];
        for (int k = 1; k < terms; k++) sum += factor[k] * rows[k * columns + j];
        target[j] = sum;
    }
}

/* The same for any number of terms. */
INLINE void add_terms(float *target, const float *base, const float *more, const float *factors,
                      int64_t gap, const float *rows, int64_t terms, int64_t columns) {
    for (int64_t k = 0; k < terms; k += TERMS, base = target, more = NULL) {
        const float *some = factors + k * gap, *row = rows + k * columns;
        switch (terms - k) { /* a loop for each number of terms, so that each is unrolled */
        case 1: add_some(target, base, more, some, gap, row, 1, columns); break;
        case 2: add_some(target, base, more, some, gap, row, 2, columns); break;
        case 3: add_some(target, base, more, some, gap, row, 3, columns); break;
        default: add_some(target, base, more, some, gap, row, TERMS, columns);
        }
    }
}

VECTORISED __attribute__((noinline)) static float dot(const float *a, const float *b, int64_t count) {
    float sums[LANES] = {0}, total = 0;
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[j + lane] * b[j + lane];
    for (; j < count; j++) total += a[j] * b[j];
    for (int width = LANES / 2; width; width /= 2)
        for (int lane = 0; lane < width; lane++) sums[lane] += sums[lane + width];
    return total + sums[0];
}

VECTORISED EXPORTED void ddp_add_and_project(int64_t rank, int64_t rows, int64_t columns,
                                             float *restrict total, const float *restrict matrix,
                                             const float *left, const float *right,
                                             const float *onto, float *result) {
    for (int64_t i = 0; i < rows; i++, total += columns, matrix += columns) {
        add_terms(total, total, matrix, left + i, rows, right, rank, columns);
        for (int64_t k = 0; k < rank; k++) result[k * rows + i] = dot(total, onto + k * columns, columns);
    }
}

/* One running sum over all rows would round once for each. So each block of rows is summed by
 * itself in `partial`, which has the shape of `result`. */
VECTORISED EXPORTED void ddp_combine_rows(int64_t rank, int64_t rows, int64_t columns,
                                          const float *matrix, const float *left,
                                          float *restrict result, float *restrict partial) {
    memset(result, 0, rank * columns * sizeof *result);
    for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
        int64_t end = MIN(first + BLOCK_ROWS, rows);
        memset(partial, 0, rank * columns * sizeof *partial);
        for (int64_t i = first; i < end; i += TERMS)
            for (int64_t k = 0; k < rank; k++)
                add_terms(partial + k * columns, partial + k * columns, NULL, left + k * rows + i,
                          1, matrix + i * columns, MIN(TERMS, end - i), columns);
        for (int64_t j = 0; j < rank * columns; j++) result[j] += partial[j];
    }
}

VECTORISED EXPORTED void ddp_multiply_out(int64_t rank, int64_t rows, int64_t columns,
                                          float *product, const float *left, const float *right) {
    for (int64_t i = 0; i < rows; i++)
        add_terms(product + i * columns, NULL, NULL, left + i, rows, right, rank, columns);
}
