"""The default load and prediction: transformers' pipelines, with their forward passes batched."""
