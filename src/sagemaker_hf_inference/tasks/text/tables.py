"""Questions about a table."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal

from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.schemas import TEXTS, TaskSchema, one_or_many, record
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Prediction, Task, count_characters, each_input
from sagemaker_hf_inference.tasks.kinds import PADDING, TRUNCATION, list_of, text
from sagemaker_hf_inference.tasks.parameters import accepts, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec

_SPECIAL_TOKENS = 2  # before and after the query
_TABLE = dict[Any, list[Any] | dict[Any, Any]] | list[dict[Any, Any]]


class TableQuestions(Task):
    input_fields = ("query", "table")
    example = '{"query": "Who?", "table": {"name": ["Ada"]}}, with texts in all cells'

    def estimate(self, call: Call, budget: Budget) -> None:
        questions = _questions_in(call)
        budget.spend(Limit.INPUTS, len(questions))
        for asked in questions or [None]:
            if self.is_ours:
                self._check(asked)
            Limit.TEXT_LENGTH.check(characters := count_characters(asked), self.settings)
            queries = each_input(asked.get("query") if isinstance(asked, dict) else None)
            Limit.BEAMS.check(len(queries), self.settings)  # they go through the model as one batch
            budget.spend(Limit.TOKENS, len(queries) * characters / CHARACTERS_PER_TOKEN)

    def answer(self, call: Call) -> Prediction:
        """Tapas's pipeline drops what does not fit. That is measured first, as it makes a DataFrame of each table."""
        questions = _questions_in(call) if self.is_ours and self.model.type == "tapas" else []
        truncated = [place for place, one in enumerate(questions) if self._is_long(one)]
        return Prediction(super().answer(call).value, truncated)

    def _is_long(self, asked: dict[str, Any]) -> bool:
        tokenizer, table = self.model.tokenizer, asked["table"]
        query, header = max(each_input(asked["query"]), key=len), table if isinstance(table, dict) else table[0]
        counts = (len(tokenizer.tokenize(text)) for text in (query, *header, *_cells_of(table)))
        return any(total > tokenizer.model_max_length for total in accumulate(counts, initial=_SPECIAL_TOKENS))

    def _check(self, asked: Any) -> None:
        table = asked.get("table") if isinstance(asked, dict) else None
        if not (table and accepts(_TABLE, table)):
            raise self.wrong_input(asked)
        lines = table.values() if isinstance(table, dict) else table  # its columns, or its rows
        if len({tuple(line) if isinstance(line, dict) else len(line) for line in lines}) > 1:
            raise self.wrong_input(table)
        for query in each_input(asked.get("query")) or [None]:
            self.text(query)
        for cell in _cells_of(table):
            self.text(cell)


def _cells_of(table: Any) -> Iterator[Any]:
    for line in table.values() if isinstance(table, dict) else table:
        yield from line.values() if isinstance(line, dict) else line


def _questions_in(call: Call) -> list[Any]:
    query = call.parameters.get("query")
    return [{"query": query, "table": call.inputs}] if query else each_input(call.inputs)


TABLE_QUESTIONS = TaskSpec(
    "table-question-answering",
    TaskSchema(
        one_or_many(record(query=TEXTS, table={"type": ["object", "array"]})),
        one_or_many(record(answer=str), 2),
        {"query": "Who is the captain?", "table": {"name": ["Ada", "Bo"], "job": ["captain", "cook"]}},
    ),
    TableQuestions,
    parameters=struct(
        query=text() | list_of(text(), 1000, 1),
        sequential=bool,
        padding=PADDING,
        truncation=TRUNCATION | Literal["drop_rows_to_fit"],
    ),
    architectures="TapasForQuestionAnswering",
)
