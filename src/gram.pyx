"""Passes over polynomial terms and categorical levels, and the solvers of Gram matrices, in float64."""

cimport numpy as cnp

cnp.import_array()

include "gram/terms.pxi"
include "gram/indexed_terms.pxi"
include "gram/whitening.pxi"
include "gram/dense_gram.pxi"
include "gram/indexed_gram.pxi"
include "gram/compensated.pxi"
include "gram/sample_statistics.pxi"
include "gram/cholesky.pxi"
include "gram/summary.pxi"
include "gram/direct.pxi"
include "gram/levels.pxi"
include "gram/cross_table.pxi"
include "gram/coordinate.pxi"
