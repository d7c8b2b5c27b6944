"""Products of a block with vectors, and of two matrices that are in cache."""

include "products/matvec.pxi"
include "products/matmul.pxi"
