"""These tests have an environment of their own, with the extra `common`, so that the others run without it."""

from sagemaker_hf_inference.patches import pipelines as compat

compat.install()  # as a worker does before transformers is imported, whichever torch its torchvision was built for
