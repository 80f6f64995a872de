"""Predict for whole data sets: a file, a folder on this machine or on Ray, or the batches that a `Scorer` is given."""
