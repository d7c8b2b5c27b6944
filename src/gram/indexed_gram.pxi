# The Gram matrix of a design that stores few of its elements.

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport sqrt

from block cimport Block
from matrix cimport Matrix, allocate_reals, choose_block_row_count, get_element, view_rows, wrap_array
from microkernels cimport indexed_axpy
from platform cimport CACHE_LINE_BYTES, ceil_div, clamp, isize
from runtime cimport RowReduction, create_vector, get_address
from simd cimport real

cdef enum:
    BAND_SIZE = 1 << 19  # sums in one band of a triangle that threads share


cdef class IndexedGram(IndexedTermReduction):
    """Sums the lower triangle, packed by rows, over the rows from `row_offset`.

    Partitions of the rows each have a small triangle. A large one is shared, in bands of its rows.
    """

    cdef Matrix y, sample_weight
    cdef const real* target_center
    cdef real* targets
    cdef real* shared_sums
    cdef isize row_offset

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        self.add_products(start, count, sums, 0, self.term_count, thread)

    cdef void run_item(self, isize item, int thread) noexcept nogil:
        if self.shared_sums == NULL:
            RowReduction.run_item(self, item, thread)
            return
        cdef isize band_start = <isize>(self.term_count * sqrt(<double>item / self.partition_count))
        cdef isize band_stop = <isize>(self.term_count * sqrt(<double>(item + 1) / self.partition_count))
        cdef isize start = self.interval_start, stop = start + self.interval_row_count
        while start < stop:
            self.add_products(start, min(self.block_row_count, stop - start), self.shared_sums, band_start,
                              band_stop, thread)
            start += self.block_row_count

    cdef void add_products(
        self, isize start, isize count, double* sums, isize band_start, isize band_stop, int thread
    ) noexcept nogil:
        """Update rows `band_start` to `band_stop` of the triangle; the last band has the targets' rows."""
        cdef Block block = view_rows(&self.X, self.row_offset + start, count, self.buffers + thread)
        cdef isize i, a, k, p = self.term_count, output_count = self.y.column_count
        cdef real* targets = self.targets + thread * (output_count + CACHE_LINE_BYTES)
        cdef real* out
        cdef real weight
        cdef TermRow row
        targets[output_count] = 1
        for i in range(count):
            row = self.expand_row(&block, i, thread)
            weight, a = get_element(&self.sample_weight, self.row_offset + start + i, 0, 1), 0
            for k in range(row.count if band_start else 0):
                a += row.indices[k] < band_start
            while a < row.count and row.indices[a] < band_stop:
                indexed_axpy(row.indices, row.values, a + 1, weight * row.values[a],
                             sums + count_triangle(row.indices[a]))
                a += 1
            if band_stop < p:
                continue
            for k in range(output_count):
                targets[k] = get_element(&self.y, self.row_offset + start + i, k, 0) - self.target_center[k]
            for k in range(output_count + 1):
                out = sums + count_triangle(p + k)
                indexed_axpy(row.indices, row.values, row.count, weight * targets[k], out)
                for a in range(k + 1):
                    out[p + a] += weight * targets[k] * targets[a]


def compute_packed_gram(dataset, basis, int thread_count):
    """Return the lower triangle packed by rows, or None unless the design is sparse."""
    cdef IndexedGram task = IndexedGram()
    if not task.wrap_inputs(dataset, basis):
        return None
    task.y, task.sample_weight = wrap_array(dataset.y), wrap_array(dataset.sample_weight)
    task.target_center = <const real*>get_address(basis.center) + task.X.column_count
    cdef isize j, row_count = task.X.row_count
    cdef isize size = count_triangle(task.term_count + task.y.column_count + 1)
    cdef isize row_work = count_triangle(task.mean_term_count + task.y.column_count + 3)
    cdef bint is_shared = size > BAND_SIZE
    task.partition_rows(row_count, choose_block_row_count(&task.X, 1 << 15, 1, 256), row_work,
                        0 if is_shared else size, thread_count)
    # Summing in segments keeps the rounding error from growing with the row count.
    cdef isize segment_row_count = max(4096, 16 * size // row_work)
    segment_row_count *= 1 if is_shared else task.partition_count
    packed = create_vector(size)
    cdef real* total = <real*>get_address(packed)
    cdef real* sums = task.sums
    if is_shared:  # no sum depends on the number of bands
        task.partition_count = clamp(size // BAND_SIZE, 1, max(1, task.mean_term_count // 2))
        task.partition_count = ceil_div(task.partition_count, task.thread_count) * task.thread_count
        task.shared_sums = sums = allocate_reals(task, size) if segment_row_count < row_count else total
    task.allocate_rows()
    task.targets = allocate_reals(task, task.thread_count * (task.y.column_count + CACHE_LINE_BYTES))
    while task.row_offset < row_count:
        task.row_count = min(segment_row_count, row_count - task.row_offset)
        task.run()
        for j in range(size if sums != total else 0):
            total[j] += sums[j]
            sums[j] = 0
        task.row_offset += task.row_count
        PyErr_CheckSignals()
    return packed
