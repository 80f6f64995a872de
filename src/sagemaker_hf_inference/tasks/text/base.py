"""Batched tasks on text, and the rule for texts longer than the model reads."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.backends.eager import is_torch
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.engines.checking.samples import as_row, text_rows, token_limit
from sagemaker_hf_inference.engines.lookups import position_table, table_sizes
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation.limits import WITHOUT_OWN_LIMIT
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, NO_TRUNCATION, Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import BatchedTask, Items
from sagemaker_hf_inference.tasks.kinds import SIDE
from sagemaker_hf_inference.tasks.parameters import Struct, fields_of, struct
from sagemaker_hf_inference.tasks.standalone.pipelines import StandaloneModel
from sagemaker_hf_inference.tasks.text.long_texts import TextTooLongError, Windows, clip, count_tokens, over, truncating
from sagemaker_hf_inference.tasks.text.token_ids import has_token_ids, items_of_ids, tensors_of

TRUNCATION_SIDE = struct(truncation_side=SIDE)

# Of the tokenizer's other options, padding never changes an answer and the rest only add to its output.
_PASSED_ON = ("add_special_tokens", "return_token_type_ids", "return_attention_mask", "split_special_tokens")
# So many characters count as a token even if they make none, as tokenizing them is work too.
_MAX_CHARACTERS_PER_TOKEN = 32


class TextTask(BatchedTask, ABC):
    truncates = False  # without being asked, which a task does only where the model's own library does
    csv_fields: Sequence[tuple[str, ...]] = ()
    # A part of a long text checks an engine as well as all of it.
    sample_defaults: Mapping[str, Any] = {"truncation": True}
    own_parameters: Struct = struct()  # that `items_of` knows, and the pipeline does not

    def built_in_samples(self) -> list[Arrays]:
        return text_rows(self.model.tokenizer, self.model.model.config)

    def prepare(self, options: EngineOptions) -> None:
        of_pipeline = self.known_parameters
        self.known_parameters = {**(of_pipeline or {}), **fields_of(self.own_parameters)}
        super().prepare(options)
        if not self.batches:
            self.known_parameters = of_pipeline
        else:
            sizes = table_sizes(self.model.model.config)
            self.table_sizes = {name: size for name, size in sizes.items() if name in self.engine.signature.inputs}

    @abstractmethod
    def items_of_texts(self, call: Call) -> Items: ...

    def items_of(self, call: Call) -> Items:
        if has_token_ids(call.inputs):
            return items_of_ids(call, self, self.limit, self.model.model.config)
        return self.items_of_texts(call)

    def tensors(self) -> dict[str, dict[str, int]]:
        return tensors_of(self.engine) if self.batches else {}

    @cached_property
    def limit(self) -> int:
        """The most tokens in a row."""
        model = self.model.model
        table = position_table(model) if is_torch(model) and not model.config.sub_configs else None
        limits = [token_limit(self.model.tokenizer, model.config), table.positions if table else None]
        limits += [model.positions] if isinstance(model, StandaloneModel) else []
        limits += [self.engine.max_tokens, self.settings.max_sequence_length]
        return min(filter(None, limits), default=WITHOUT_OWN_LIMIT)

    def estimate(self, call: Call, budget: Budget) -> None:
        if not self.batches:
            super().estimate(call, budget)
        elif has_token_ids(call.inputs):
            budget.spend(Limit.INPUTS, len(each_input(call.inputs)))
        else:
            self.estimate_texts(call, budget)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        self.estimate_rows(call, each_input(call.inputs), budget)

    def estimate_rows(
        self, call: Call, inputs: Sequence[Any], budget: Budget, *, shared: int = 0, times: int = 1
    ) -> None:
        """Spend the tokens of `inputs`, each read so many `times` and beside so many `shared` characters."""
        budget.spend(Limit.INPUTS, len(inputs) * times)
        characters = [count_characters(one) + shared for one in inputs]
        if call.parameters.get("long_text"):
            Limit.TEXT_LENGTH.check(max(characters, default=0) - shared, self.settings)
            budget.spend(Limit.TOKENS, times * sum(characters) / CHARACTERS_PER_TOKEN)
        else:
            budget.spend(Limit.TOKENS, times * sum(min(one / CHARACTERS_PER_TOKEN, self.limit) for one in characters))

    def rows_for(self, call: Call, texts: Sequence[Any], options: dict[str, Any]) -> tuple[list[Arrays], bool]:
        """The row for a text or a pair, or with "long_text" one for each window; and whether it was truncated."""
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise self.wrong_input(wrong[0])
        windows, prompt = [texts], self.prompt_for(call.parameters)
        if call.parameters.get("long_text"):
            windows = self.windows(call, options, prompt).of_row(list(map(self.cased, texts)))
            options = options | {"truncation": False}
        kept = windows[: call.parameters.get("max_chunks_per_doc")]
        rows = [self.row_for(call, prompt, window, options) for window in kept]
        return [row for row, _ in rows], len(kept) < len(windows) or any(is_truncated for _, is_truncated in rows)

    def row_for(self, call: Call, prompt: str, texts: Sequence[str], options: dict[str, Any]) -> tuple[Arrays, bool]:
        return self.tokenize(call.budget, *map(self.cased, [prompt + texts[0], *texts[1:]]), **options)

    def windows(self, call: Call, options: dict[str, Any], prompt: str = "") -> Windows:
        limit = min(options.get("max_length") or self.limit, self.limit)
        return Windows(self.model.tokenizer, limit, call.budget, self.cased(prompt))

    def prompt_for(self, parameters: Mapping[str, Any]) -> str:
        return ""

    def cased(self, text: str) -> str:
        """A text in the case that the model was trained on."""
        return text

    def tokenize(self, budget: Budget, text: Any, pair: Any = None, /, **options: Any) -> tuple[Arrays, bool]:
        """The row for a text, and whether it was truncated. `options` are the tokenizer's, from the request."""
        strategy, asked = options.pop("truncation", None), options.pop("max_length", None)
        if strategy in NO_TRUNCATION or (strategy is None and options.get("padding")):
            asked = None  # the tokenizer reads max_length as a limit only otherwise
        side, limit = options.pop("truncation_side", None), min(asked or self.limit, self.limit)
        if strategy is None:  # to name a side, or a length that the model can read, is to ask for it too
            strategy = self.truncates or bool(side) or asked == limit
        if side:
            with truncating(self.model.tokenizer, side):
                return self.tokenize(budget, text, pair, truncation=strategy, max_length=limit, **options)
        given = [text] if pair is None else [text, pair]
        texts = self._clipped(given)
        options = {name: value for name, value in options.items() if name in _PASSED_ON and value is not None}
        if strategy in NO_TRUNCATION and list(map(len, texts)) != list(map(len, given)):
            raise self._too_long(over(sum(map(len, given)), limit), limit)
        encoding, is_truncated = self._encode(texts, limit, strategy, options)
        if not encoding[TOKENS]:
            raise InferenceError("A text is empty, and this model needs at least one token.")
        spend_tokens(budget, len(encoding[TOKENS]), texts)
        return as_row(encoding), is_truncated

    def _clipped(self, given: list[Any]) -> list[str]:
        for text in given:
            if not isinstance(text, str):
                raise self.wrong_input(text)
        tokenizer = self.model.tokenizer
        texts = [clip(text, self.limit, tokenizer, self.settings) for text in given]
        if len(texts) == 2:
            # Truncation leaves an odd token to the longer text of a pair, so that must stay the longer.
            longer = len(given[1]) >= len(given[0])
            if len(texts[longer]) < len(given[longer]) and len(texts[not longer]) > self.limit:
                tokens = max(self.limit, count_tokens(texts[not longer], tokenizer))
                texts[longer] = clip(given[longer], tokens, tokenizer, self.settings)
        return [self.text(text) for text in texts]

    def _encode(self, texts: list[str], limit: int, strategy: Any, options: dict[str, Any]) -> tuple[Any, bool]:
        tokenizer = self.model.tokenizer
        if sum(map(len, texts)) < CHARACTERS_PER_TOKEN * limit or strategy in NO_TRUNCATION:
            encoding = tokenizer(*texts, truncation=False, verbose=False, **options)
            if len(encoding[TOKENS]) <= limit:
                return encoding, False
            if strategy in NO_TRUNCATION:
                raise self._too_long(f"{len(encoding[TOKENS])} tokens", limit)
        if limit <= tokenizer.num_special_tokens_to_add(pair=len(texts) == 2):
            raise InferenceError(f'A "max_length" of {limit} leaves no room beside the special tokens. Raise it.')
        # With room for one token more, a text that was truncated shows by its length.
        options = {"truncation": strategy if isinstance(strategy, str) else True, **options}
        try:
            encoding = tokenizer(*texts, max_length=limit + 1, **options)
            if len(encoding[TOKENS]) <= limit:
                return encoding, False
            return tokenizer(*texts, max_length=limit, **options), True
        except Exception as error:
            if type(error) is not Exception:  # the tokenizers library raises nothing more specific
                raise
            raise InferenceError(f"The text cannot be truncated to {limit} tokens: {error}") from None

    def _too_long(self, size: str, limit: int) -> TextTooLongError:
        return TextTooLongError(size, limit, has_windows="long_text" in (self.known_parameters or ()))


def spend_tokens(budget: Budget, tokens: int, texts: Sequence[str]) -> None:
    budget.spend(Limit.TOKENS, max(tokens, sum(map(len, texts)) // _MAX_CHARACTERS_PER_TOKEN))
