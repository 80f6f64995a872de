"""SageMaker endpoints and batch jobs, through boto3."""
