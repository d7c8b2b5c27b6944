"""The scikit-learn estimators: parameters, validation and fitted attributes."""
