# A triangular solve on a block of terms, which makes nearly dependent columns nearly orthogonal.

from platform cimport isize
from simd cimport REGISTERS, WIDTH, load, load_once, real, splat, store, vec

cdef enum:
    PANEL_COLUMNS = 4  # solved at once
    MAX_VECTORS = 4  # vectors of rows solved at once


cdef inline void solve_panel(
    real* block, isize stride, const real* factor, isize term_count, isize start, int width, int vector_count
) noexcept nogil:
    """Solve `width` columns from `start`, given that the earlier ones are solved."""
    cdef vec sums[PANEL_COLUMNS * MAX_VECTORS]
    cdef vec solved[MAX_VECTORS]
    cdef const real* column = factor + start * term_count
    cdef isize i
    cdef int c, other, v
    for c in range(width):
        for v in range(vector_count):
            sums[c * vector_count + v] = load(block + (start + c) * stride + v * WIDTH)
    for i in range(start):
        for v in range(vector_count):
            solved[v] = load_once(block + i * stride + v * WIDTH)
        for c in range(width):
            for v in range(vector_count):
                sums[c * vector_count + v] -= splat(column[c * term_count + i]) * solved[v]
    for c in range(width):
        for v in range(vector_count):
            solved[v] = sums[c * vector_count + v] * splat(1 / column[c * term_count + start + c])
            store(block + (start + c) * stride + v * WIDTH, solved[v])
            for other in range(c + 1, width):
                sums[other * vector_count + v] -= splat(column[other * term_count + start + c]) * solved[v]


cdef inline void solve_rows(
    real* block, isize stride, const real* factor, isize term_count, int vector_count
) noexcept nogil:
    cdef isize j
    for j in range(term_count // PANEL_COLUMNS):
        solve_panel(block, stride, factor, term_count, j * PANEL_COLUMNS, PANEL_COLUMNS, vector_count)
    for j in range(term_count // PANEL_COLUMNS * PANEL_COLUMNS, term_count):
        solve_panel(block, stride, factor, term_count, j, 1, vector_count)


cdef void whiten_terms(real* block, isize stride, isize count, const real* factor,
                       isize term_count) noexcept nogil:
    """Divide `count` rows of a column-major block by `factor`, a column-major upper triangle."""
    cdef int vector_count = MAX_VECTORS if REGISTERS == 32 else 2
    cdef isize i = 0
    while i + vector_count * WIDTH <= count:
        solve_rows(block + i, stride, factor, term_count, vector_count)
        i += vector_count * WIDTH
    while i < count:
        solve_rows(block + i, stride, factor, term_count, 1)
        i += WIDTH
