"""Deploy with the SageMaker Python SDK, version 2 (`pip install "sagemaker<3"`). Only `image_uri` is new.

python with_the_sdk.py ROLE_ARN IMAGE_URI
"""

import sys

from sagemaker.huggingface import HuggingFaceModel

role, image = sys.argv[1:]
model = HuggingFaceModel(
    role=role, image_uri=image, env={"HF_MODEL_ID": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
)
predictor = model.deploy(initial_instance_count=1, instance_type="ml.c7i.xlarge")
try:
    print(predictor.predict({"inputs": "The soup was lovely."}))
finally:
    predictor.delete_model()
    predictor.delete_endpoint()
