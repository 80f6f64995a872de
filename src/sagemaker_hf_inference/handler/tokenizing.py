"""Answer a request for a text's tokens, with the loaded model's own tokenizer."""

import json
from typing import Any

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.validation import require_encodable
from sagemaker_hf_inference.handler.request import RequestState
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Task

_TOKEN_CHARACTERS = len('{"id":1,"text":"","special":false,"start":0,"stop":1},')


def tokenize(task: Task, state: RequestState) -> Coro[bytes]:
    """The JSON of each text's tokens. The front has checked the body, and that there is a tokenizer."""
    call, tokenizer, budget = json.loads(state.request.body), task.sole_tokenizer, state.budget
    budget.answer_limit = state.estimate.answer_limit = Limit.ANSWER_BYTES
    texts = [task.as_read(text, call["prompt_name"]) for text in call["inputs"]]
    for text in texts:
        require_encodable(text)
        Limit.TEXT_LENGTH.check(len(text), task.settings)
        state.estimate.spend_answer(characters=len(text) / CHARACTERS_PER_TOKEN * _TOKEN_CHARACTERS)
    answers = []
    for text in texts:
        try:
            tokens = _tokens_in(text, tokenizer, call["add_special_tokens"])
        except Exception as error:  # such as a tokenizer for tables or pages, which takes no text alone
            raise InferenceError(f"The model's tokenizer raised {type(error).__name__} for a text.", 424) from None
        answers.append(write_json(tokens))
        budget.spend(Limit.TOKENS, len(tokens))
        budget.spend_answer(characters=len(answers[-1]))
        yield None
    return b"[" + b",".join(answers) + b"]"


def _tokens_in(text: str, tokenizer: Any, adds_special: bool) -> list[dict[str, Any]]:
    """Each token with its part of the text. One that the tokenizer adds has none, and a slow tokenizer tells none."""
    wanted = {"return_special_tokens_mask": True, "return_offsets_mapping": tokenizer.is_fast}
    encoding = tokenizer(text, add_special_tokens=adds_special, truncation=False, verbose=False, **wanted)
    ids = encoding["input_ids"]
    spans = encoding["offset_mapping"] if tokenizer.is_fast else [None] * len(ids)
    rows = zip(ids, tokenizer.convert_ids_to_tokens(ids), encoding["special_tokens_mask"], spans, strict=True)
    tokens = []
    for number, name, is_added, span in rows:
        start, stop = (None, None) if is_added or span is None else span
        part = name if start is None else text[start:stop]
        tokens.append({"id": number, "text": part, "special": bool(is_added), "start": start, "stop": stop})
    return tokens
