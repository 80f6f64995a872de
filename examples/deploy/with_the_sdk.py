"""Deploy with the SageMaker Python SDK, version 2 (`pip install "sagemaker<3"`). Only `image_uri` is new.

python with_the_sdk.py ROLE_ARN "$(sagemaker-hf build)"
"""

import sys

from sagemaker.huggingface import HuggingFaceModel

role, image = sys.argv[1:]
model = HuggingFaceModel(
    role=role, image_uri=image, env={"HF_MODEL_ID": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
)
# On g4dn, g5 or p4d, our GPU image starts only with inference_ami_version="al2023-ami-sagemaker-inference-gpu-4-1".
# On inf2, pass "al2-ami-sagemaker-inference-neuron-2".
predictor = model.deploy(initial_instance_count=1, instance_type="ml.c7i.xlarge")
try:
    print(predictor.predict({"inputs": "The soup was lovely."}))
finally:
    predictor.delete_model()
    predictor.delete_endpoint()
