"""Questions about a table."""

from typing import Any

from sagemaker_hf_inference.limits import Budget, Limit
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Task, count_characters, each_input


class TableQuestions(Task):
    input_fields = ("query", "table")
    example = '{"query": "Who?", "table": {"name": ["Ada"]}}, with texts in all cells'

    def estimate(self, call: Call, budget: Budget) -> None:
        query = call.parameters.get("query")
        questions = [{"query": query, "table": call.inputs}] if query else each_input(call.inputs)
        budget.spend(Limit.INPUTS, len(questions))
        for asked in questions or [None]:
            if self.is_ours:
                self._check(asked)
            Limit.TEXT_LENGTH.check(characters := count_characters(asked), self.settings)
            queries = each_input(asked.get("query") if isinstance(asked, dict) else None)
            Limit.BEAMS.check(len(queries), self.settings)  # they go through the model as one batch
            budget.spend(Limit.TOKENS, len(queries) * characters / CHARACTERS_PER_TOKEN)

    def _check(self, asked: Any) -> None:
        table = asked.get("table") if isinstance(asked, dict) else None
        lines = list(table.values()) if isinstance(table, dict) else table  # its columns, or its rows
        form = list | dict if isinstance(table, dict) else dict
        if not (lines and isinstance(lines, list) and all(isinstance(line, form) for line in lines)):
            raise self.wrong_input(asked)
        if len({tuple(line) if isinstance(line, dict) else len(line) for line in lines}) > 1:
            raise self.wrong_input(table)
        for text in each_input(asked.get("query")) or [None]:
            self.text(text)
        for line in lines:
            for cell in line.values() if isinstance(line, dict) else line:
                self.text(cell)
