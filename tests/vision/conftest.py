"""These tests have an environment of their own, with the extra `common`, so that the others run without it."""

from sagemaker_hf_inference.patches import registry, worker  # noqa: F401

# As a worker does before transformers is imported, whichever torch its torchvision was built for.
registry.install(registry.Scope.ALWAYS)
