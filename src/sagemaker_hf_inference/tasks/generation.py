"""Tasks that write text, whole or token by token."""

from collections.abc import Sequence
from typing import Any

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.codecs.events import EventStream
from sagemaker_hf_inference.engines.samples import token_limit
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, check_count
from sagemaker_hf_inference.tasks.streaming import stream_tokens


class Generation(Task):
    csv_fields: Sequence[Fields] = ()
    streams = True

    def answer(self, call: Call) -> Prediction:
        if self.is_ours:
            self._check(call.inputs)
        options = call.parameters
        for name in ("max_new_tokens", "max_length", "num_beams", "num_return_sequences"):
            check_count(options, name)
        check_count(options, "seed", lowest=0, highest=2**64 - 1)
        if stop := options.pop("stop", None):
            options |= {"stop_strings": stop, "tokenizer": self.model.tokenizer}
        if (seed := options.pop("seed", None)) is not None:
            import transformers

            transformers.set_seed(seed % 2**32)
        if not call.stream:
            return Prediction(self._generate(call.inputs, options))
        if not (isinstance(call.inputs, str) or _is_chat(call.inputs)):
            raise InferenceError("A stream answers one text or one chat. Send each in a request of its own.")
        if options.get("num_beams", 1) != 1 or options.get("num_return_sequences", 1) != 1:
            raise InferenceError('A stream follows one sequence. Leave out "num_beams" and "num_return_sequences".')
        if not self.can_stream:
            raise InferenceError('TensorFlow models cannot stream. Leave out "stream".')
        events = stream_tokens(self.model, lambda hooks: self._generate(call.inputs, options | hooks), options)
        return Prediction(EventStream(events))

    @property
    def can_stream(self) -> bool:
        return getattr(self.model, "framework", "pt") == "pt"

    def _generate(self, inputs: Any, options: dict[str, Any]) -> Any:
        try:
            return self.model(inputs, **options)
        except IndexError:  # a position past the end of the model's table
            limit = token_limit(self.model.tokenizer, self.model.model.config)
            raise InferenceError(
                f"The text and its answer need more than the {limit} tokens that the model reads. "
                'Shorten the text, set "truncation": true, or lower "max_new_tokens".'
            ) from None

    def _check(self, inputs: Any) -> None:
        for one in inputs if inputs and isinstance(inputs, list) and not _is_chat(inputs) else [inputs]:
            if not _is_chat(one):
                self.text(one)
            elif self.name != "text-generation" or not self.model.tokenizer.chat_template:
                raise InferenceError("This model has no chat template, so it takes no messages. Send a text.")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) and "role" in one for one in value)
