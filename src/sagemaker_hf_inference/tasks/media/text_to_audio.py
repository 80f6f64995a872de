"""Text to speech or music."""

from sagemaker_hf_inference.core.generation import TokenId
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.schemas import CHAT, NUMBERS, TEXTS, TaskSchema, either, one_or_many, record
from sagemaker_hf_inference.generation import limits
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Task, count_characters, each_input, is_chat
from sagemaker_hf_inference.tasks.generate_parameters import GENERATE
from sagemaker_hf_inference.tasks.generating import check_chat, spend_generation
from sagemaker_hf_inference.tasks.kinds import FRACTION, NAME, TOKENIZE, for_callers, matching, number
from sagemaker_hf_inference.tasks.parameters import each, fields_of, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec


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
        limit = self.settings.max_sequence_length or limits.WITHOUT_OWN_LIMIT
        context = limits.Context(limit, is_hard=False)
        for text in texts:
            if is_chat(text) and getattr(getattr(self.model, "processor", None), "chat_template", None):
                check_chat(text)
            elif not self.text(text).strip():
                raise self.wrong_input(None)
            if (characters := count_characters(text)) > context.tokens:
                raise context.too_long(f"The text has {characters} characters, each of which may be a token")
            budget.spend(Limit.TOKENS, characters / CHARACTERS_PER_TOKEN)


_SPEAK = struct(
    GENERATE,
    # Bark has three models, each with all of them.
    **{
        f"{part}_{name}": one.kind
        for part in ("semantic", "coarse", "fine")
        for name, one in fields_of(GENERATE).items()
    },
    **each("threshold minlenratio min_eos_p", FRACTION),
    **each("speaker_id spkr_id", TokenId),
    **each("speaker tgt_lang", NAME),
    maxlenratio=number(0, 100),
    speaking_rate=number(0.1, 10),
    output_audio=bool,
)
_VOICE = matching(r"(v2/)?[a-z]{2}_speaker_\d+|announcer", "a voice of the model's, such as v2/en_speaker_6")
_SOUNDS = one_or_many(record(audio=NUMBERS, sampling_rate=int))

TEXT_TO_AUDIO = TaskSpec(
    "text-to-audio",
    TaskSchema(either(TEXTS, CHAT), _SOUNDS, "The ferry is late.", file_type="audio/wav"),
    TextToAudio,
    parameters=struct(
        **each("forward_params generate_kwargs", _SPEAK),
        **each("preprocess_params processor_kwargs", struct(TOKENIZE, voice_preset=for_callers(_VOICE))),
    ),
    aliases=("text-to-speech",),
    architectures=r"Musicgen\w*ForConditionalGeneration|VitsModel|BarkModel|ForTextToSpeech",
)
