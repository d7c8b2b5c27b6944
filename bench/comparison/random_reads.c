/* Lower bound on the time of a shuffled epoch: the memory reads, with no shuffle and no update. */
#include <stdint.h>

enum { CACHE_LINE_DOUBLES = 8, PREFETCH_CACHE_LINES = 32 };

/* Return the sum of y[i] and of one element in each cache line of X[i], for i in row_indices. */
double read_rows(const double *X, const double *y, const int32_t *row_indices, int64_t row_count,
                 int64_t column_count) {
    int64_t prefetch_distance = 1 + PREFETCH_CACHE_LINES * CACHE_LINE_DOUBLES / column_count;
    double sum = 0;
    for (int64_t i = 0; i < row_count; i++) {
        int64_t next = row_indices[i + prefetch_distance < row_count ? i + prefetch_distance : i];
        const double *row = X + row_indices[i] * column_count, *next_row = X + next * column_count;
        __builtin_prefetch(y + next);
        __builtin_prefetch(next_row + column_count - 1);
        double row_sum = y[row_indices[i]] + row[column_count - 1];
        for (int64_t j = 0; j < column_count; j += CACHE_LINE_DOUBLES) {
            __builtin_prefetch(next_row + j);
            row_sum += row[j];
        }
        sum += row_sum;
    }
    return sum;
}
