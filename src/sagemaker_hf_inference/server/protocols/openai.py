"""What OpenAI's routes share."""

from typing import Any, ClassVar

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.invocations import listed
from sagemaker_hf_inference.server.routes import ErrorBody


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(ErrorBody):
    prefix: ClassVar = "/v1/"
    error: ErrorDetail

    @classmethod
    def of(cls, error: InferenceError) -> "OpenAIError":
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        code = {401: "invalid_api_key", 404: "model_not_found"}.get(error.status)
        return cls(ErrorDetail(error.message, kind, None, code))


def texts_in(call: dict[str, Any], field: str, settings: Settings) -> list[str]:
    texts = [call[field]] if isinstance(call.get(field), str) else call.get(field)
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        raise InferenceError(f'"{field}" must be a text or a list of texts. Token ids would be of another tokenizer.')
    return listed(texts, settings)
