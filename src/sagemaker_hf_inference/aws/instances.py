"""What SageMaker's instance types have and need."""

import logging
import re

logger = logging.getLogger(__name__)

# These start on a driver too old for CUDA 13 unless told otherwise. Later families are left to SageMaker.
_CUDA_13_FAMILIES = ("g4dn", "g5", "g6", "g6e", "p4d", "p4de", "p5", "p5e", "p5en")
_TOO_OLD_FOR_CUDA_13 = ("p2", "p3")
_OLDER_CUDA_TAG = re.compile(r":[^/]*cu(da)?-?1[12][^/]*$")
_LOCAL_STORAGE = re.compile(r"[a-z]+\d+[a-z]*d|g[5-9]|p[5-9]|trn|dl")


class Instance:
    def __init__(self, instance_type: str) -> None:
        self.type, self.family = instance_type, instance_type.removeprefix("ml.").partition(".")[0]
        self.has_gpu = bool(re.match(r"[gp]\d", self.family))
        self.has_neuron = self.family.startswith(("inf", "trn"))
        self.has_accelerator = self.has_gpu or self.has_neuron
        self.is_arm = bool(re.match(r"[a-z]+\d+g", self.family))  # Graviton
        self.is_burstable = bool(re.match(r"t\d", self.family))
        # A disk of its own, which has a fixed size and encrypts itself.
        self.has_local_storage = bool(_LOCAL_STORAGE.match(self.family))

    def endpoint_ami(self, image: str) -> str | None:
        """The host image that an endpoint needs for the container's `image`, or None for SageMaker's default."""
        if self.family.startswith(("inf2", "trn")):
            return "al2-ami-sagemaker-inference-neuron-2"
        return "al2023-ami-sagemaker-inference-gpu-4-1" if self._needs_cuda_13_driver(image) else None

    def batch_ami(self, image: str) -> str | None:
        return "al2-ami-sagemaker-batch-gpu-580" if self._needs_cuda_13_driver(image) else None

    def _needs_cuda_13_driver(self, image: str) -> bool:
        """Whether to ask for the host image with the newer driver.

        Our GPU image has CUDA 13. One whose tag names an older CUDA may hang on that driver.
        """
        if _OLDER_CUDA_TAG.search(image):
            return False
        if self.family in _TOO_OLD_FOR_CUDA_13:
            logger.warning("%s is too old for CUDA 13, so an image built from Dockerfile.gpu will not start", self.type)
        return self.family in _CUDA_13_FAMILIES
