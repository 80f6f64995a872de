import sagemaker_hf_inference  # noqa: F401  (switches telemetry off before any library is imported)
