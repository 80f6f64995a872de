"""`sagemaker-hf compare`: send recorded requests again, and say which answers mean something else."""
