"""Training by repeated `partial_fit` calls."""

from sklearn.base import clone


def fit_in_chunks(model, X, y, chunk_size, sample_weight=None, *, order=None, **keywords):
    """Call `partial_fit` on each chunk of `chunk_size` rows, and return `model`.

    `order` holds the row indices of the stream; the default is every row in sequence.
    """
    for start in range(0, len(y if order is None else order), chunk_size):
        chunk_slice = slice(start, start + chunk_size)
        selection = chunk_slice if order is None else order[chunk_slice]
        chunk_weight = None if sample_weight is None else sample_weight[selection]
        model.partial_fit(X[selection], y[selection], chunk_weight, **keywords)
    return model


def fit_batch_and_streamed(estimator, X, y, sample_weight=None, chunk_size=None):
    streamed = fit_in_chunks(clone(estimator), X, y, chunk_size or 1 + len(y) // 3, sample_weight)
    return clone(estimator).fit(X, y, sample_weight), streamed
