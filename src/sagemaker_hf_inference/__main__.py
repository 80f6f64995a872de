"""`python -m sagemaker_hf_inference` is `sagemaker-hf`, for where that is not on the PATH."""

from sagemaker_hf_inference.cli.main import main

if __name__ == "__main__":
    main()
