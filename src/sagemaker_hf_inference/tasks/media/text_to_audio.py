"""Text to speech or music."""

from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Task, count_characters, each_input, is_chat
from sagemaker_hf_inference.tasks.generation import context_length
from sagemaker_hf_inference.tasks.generation.checks import check_chat, spend_generation


class TextToAudio(Task):
    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        texts = each_input(call.inputs)
        spend_generation(self.model, call.parameters, len(texts), budget)
        if not self.is_ours:
            return
        if not texts:
            raise self.wrong_input(call.inputs)
        # Many of these models have no `generate` to guard and no limit of their own, and attend over the whole text.
        limit = self.settings.max_sequence_length or context_length.WITHOUT_OWN_LIMIT
        context = context_length.Context(limit, is_hard=False)
        for text in texts:
            if is_chat(text) and getattr(getattr(self.model, "processor", None), "chat_template", None):
                check_chat(text)
            elif not self.text(text).strip():
                raise self.wrong_input(None)
            if (characters := count_characters(text)) > context.tokens:
                raise context.too_long(f"The text has {characters} characters, each of which may be a token")
            budget.spend(Limit.TOKENS, characters / CHARACTERS_PER_TOKEN)
