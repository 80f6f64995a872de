"""Tasks on sound."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, Literal

import numpy as np

from sagemaker_hf_inference.codecs import audio
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import TokenId
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.schemas import (
    LABELS,
    RANKED_LABELS,
    TaskSchema,
    array,
    either,
    kind_of_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.generation.limits import check_token_ids
from sagemaker_hf_inference.tasks.base import Call, Prediction, each_input, flattened
from sagemaker_hf_inference.tasks.batched import Item
from sagemaker_hf_inference.tasks.generate_parameters import GENERATE, is_temperature
from sagemaker_hf_inference.tasks.generating import GeneratingTask, spend_generation
from sagemaker_hf_inference.tasks.kinds import NAME, SCORING, list_of, number, pair, text, where, whole
from sagemaker_hf_inference.tasks.media.attachments import attachments_in
from sagemaker_hf_inference.tasks.media.base import MediaTask
from sagemaker_hf_inference.tasks.media.batched import CANDIDATES, ZERO_SHOT, BatchedMedia, ZeroShotMedia
from sagemaker_hf_inference.tasks.parameters import each, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec

_CTC_WINDOW_SECONDS = 30
_MAX_OVERLAP = 0.9
_RATE = "sampling_rate"
_ENGLISH = ("en", "english", "<|en|>")
_CANNOT_TRANSLATE = 'This model only transcribes. Leave out "task", or use /v1/audio/transcriptions.'


class AudioTask(MediaTask):
    medium, request_fields = "audio", (_RATE,)
    example = '"the audio file in base64"'

    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        """A rate beside "inputs" counts for the samples there. Passed over, it would change their pitch."""
        call = super().read(data, budget, is_callers)
        if isinstance(data, dict) and "inputs" in data and data.get(_RATE) is not None:
            for recording in attachments_in(call.inputs):
                recording.rate = recording.rate or audio.checked_rate(data[_RATE])
        return call


class SpeechRecognition(GeneratingTask, AudioTask):
    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        if self.model.type == "seq2seq_whisper":
            self._check_for_whisper(flattened(call.parameters))
        elif self.is_stock and call.parameters.get("prompt"):
            raise InferenceError('Only Whisper takes a "prompt". Leave it out.')
        elif self.model.type.startswith("ctc") and flattened(call.parameters).get("task") == "translate":
            raise InferenceError(_CANNOT_TRANSLATE)
        if chunk := call.parameters.get("chunk_length_s"):
            stride = call.parameters.get("stride_length_s")
            stride = chunk / 6 if stride is None else stride
            step = chunk - (sum(stride) if isinstance(stride, list | tuple) else 2 * stride)
            if step < chunk * (1 - _MAX_OVERLAP):
                raise InferenceError('"stride_length_s" leaves too little of each chunk. Lower it, or leave it out.')
            if self.model.type.startswith("seq2seq"):  # a short chunk costs as much as a long one
                seconds = sum(one.seconds(self.rate) for one in attachments_in(call.inputs))
                spend_generation(self.model, call.parameters, int(seconds / step), budget)

    def _check_for_whisper(self, options: dict[str, Any]) -> None:
        """Check the parameters that Whisper's own `generate` uses before it calls the guarded one."""
        model = self.model.model
        check_token_ids(options, model.config)
        if self._is_english_only and str(options.get("language") or "en").lower() not in _ENGLISH:
            raise InferenceError('This model knows only English. Leave out "language", or serve a multilingual one.')
        if self._is_english_only and options.get("task") == "translate":
            raise InferenceError(_CANNOT_TRANSLATE)
        is_set = {name for name, value in (vars(model.generation_config) | options).items() if value is not None}
        if "no_speech_threshold" in is_set and "logprob_threshold" not in is_set:
            raise InferenceError('"no_speech_threshold" needs a "logprob_threshold", such as -1.0.')
        if options.get("logprob_threshold") is not None and options.get("temperature") is None:
            raise InferenceError('"logprob_threshold" needs a "temperature", such as [0.0, 0.2, 0.4].')

    @property
    def _is_english_only(self) -> bool:
        return getattr(self.model.model.generation_config, "is_multilingual", None) is False

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        return self.beside_others(partial(self.answer, call))

    def answer_decoded(self, call: Call) -> Prediction:
        if isinstance(call.inputs, list):
            return Prediction([self._transcribe(one, dict(call.parameters)) for one in call.inputs])
        return Prediction(self._transcribe(call.inputs, call.parameters))

    def _transcribe(self, recording: Any, parameters: dict[str, Any]) -> Any:
        samples = recording.get("raw", recording.get("array")) if isinstance(recording, dict) else recording
        if not isinstance(samples, np.ndarray):
            raise self.wrong_input(recording)
        if self.model.type != "seq2seq_whisper":
            return self.call_model(recording, self.windowed(samples, parameters))
        parameters = self._with_prompt(parameters) if self.is_stock else parameters
        if self._is_english_only:  # for which transformers refuses them, even where they ask for what it does
            parameters = _without(parameters, ("language", "task"))
        if not self._is_long(samples) or parameters.get("chunk_length_s") or parameters.get("return_timestamps"):
            return self.call_model(recording, parameters)
        # Whisper finds where its next window starts by timestamps, so it must make them, asked for or not.
        answer = self.call_model(recording, parameters | {"return_timestamps": True})
        if not parameters.get("return_language"):
            return {"text": answer["text"]}
        runs = groupby(answer["chunks"], lambda chunk: chunk.get("language"))
        chunks = [{"language": language, "text": "".join(one["text"] for one in run)} for language, run in runs]
        return {"text": answer["text"], "chunks": chunks}

    def _with_prompt(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The parameters, with a prompt's last tokens, which may take a third of what the decoder reads."""
        import torch

        parameters = dict(parameters)
        model, tokenizer = self.model.model, self.model.tokenizer
        if not (prompt := parameters.pop("prompt", "").strip()):
            return parameters
        start = tokenizer.convert_tokens_to_ids("<|startofprev|>")
        tokens = tokenizer(f" {prompt}", add_special_tokens=False, verbose=False)["input_ids"]
        words = [token for token in tokens if token < tokenizer.eos_token_id]  # the others are special tokens
        ids = torch.tensor([start, *words[-(model.config.max_target_positions // 3) :]], device=model.device)
        return parameters | {"generate_kwargs": parameters.get("generate_kwargs", {}) | {"prompt_ids": ids}}

    def windowed(self, samples: Any, parameters: dict[str, Any]) -> dict[str, Any]:
        """The parameters, with chunks for a long recording, as attention over all of it would not fit in memory."""
        if isinstance(samples, np.ndarray) and self._is_long(samples) and not parameters.get("chunk_length_s"):
            return parameters | {"chunk_length_s": _CTC_WINDOW_SECONDS}
        return parameters

    def _is_long(self, samples: Any) -> bool:
        return len(samples) > getattr(self.model.feature_extractor, "n_samples", _CTC_WINDOW_SECONDS * self.rate)


class ZeroShotSounds(AudioTask, ZeroShotMedia):
    output = "logits_per_audio"


class AudioClassification(AudioTask, BatchedMedia):
    """Its recordings are batched by length."""


class CtcRecognition(SpeechRecognition, BatchedMedia):
    @classmethod
    def can_batch(cls, pipeline: Any) -> bool:
        return pipeline.type.startswith("ctc") and super().can_batch(pipeline)

    def item_for(self, value: Any, parameters: dict[str, Any]) -> Item:
        return super().item_for(value, self.windowed(value, parameters))

    def row_of(self, tensors: Any) -> Arrays:
        names = (self.model.model.main_input_name, "attention_mask")
        return super().row_of({name: tensors[name] for name in names if name in tensors})


def _without(parameters: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    kept = {name: value for name, value in parameters.items() if name not in names}
    return kept | ({"generate_kwargs": _without(kept["generate_kwargs"], names)} if "generate_kwargs" in kept else {})


_WHISPER = struct(
    GENERATE,
    **each("is_multilingual condition_on_prev_tokens return_token_timestamps return_segments", bool),
    **each("compression_ratio_threshold logprob_threshold no_speech_threshold", number(-1e6)),
    **each("language tgt_lang", NAME),
    temperature=where(
        number() | list_of(number(), 10, 1),
        lambda value: all(map(is_temperature, each_input(value))),
        "0, or a number from 1e-06 to 1000000, or a list of up to 10 of them",
    ),
    task=Literal["transcribe", "translate"],
    prompt_condition_type=Literal["first-segment", "all-segments"],
    forced_decoder_ids=list_of(pair(TokenId, TokenId | None), 10, 1),
    return_timestamps=bool | Literal["word", "char"],
)
_BEAM_DECODER = struct(
    beam_width=whole(1, 2000),
    hotwords=list_of(NAME, 1000),
    **each("beam_prune_logp token_min_logp hotword_weight alpha beta unk_score_offset", number(-1000, 1000)),
)
_SOUNDS = one_or_many(either(bytes, list[float], record({"raw": list[float], "array": list[float]}, sampling_rate=int)))

SPEECH_RECOGNITION = TaskSpec(
    "automatic-speech-recognition",
    TaskSchema(_SOUNDS, one_or_many(record({"chunks": array(record(text=str))}, text=str))),
    SpeechRecognition,
    CtcRecognition,
    parameters=struct(
        _WHISPER,
        **each("ignore_warning return_language", bool),
        generate_kwargs=_WHISPER,
        prompt=text(10_000),
        decoder_kwargs=_BEAM_DECODER,
        chunk_length_s=where(number(0, 600), lambda value: not 0 < value < 1, "0, or a number from 1 to 600"),
        stride_length_s=number(0, 300) | list_of(number(0, 300), 2, 2),
    ),
    architectures="(Whisper|Speech2Text|Moonshine)ForConditionalGeneration|ForCTC|"
    "ForSpeechToText|SpeechEncoderDecoderModel",
    has_kv_cache=True,
    rows=kind_of_rows({"text": str}, unless=("return_timestamps", "return_language")),
)
CLASSIFICATION = TaskSpec(
    "audio-classification",
    TaskSchema(_SOUNDS, LABELS),
    AudioTask,
    AudioClassification,
    parameters=SCORING,
    architectures=r"(Wav2Vec2\w*|Hubert|WavLM|Data2VecAudio|SEWD?|UniSpeech\w*)ForSequenceClassification|"
    "ForAudioClassification",
    on_neuron=True,
    rows=RANKED_LABELS,
)
ZERO_SHOT_CLASSIFICATION = TaskSpec(
    "zero-shot-audio-classification",
    TaskSchema(_SOUNDS, LABELS, parameters=CANDIDATES),
    AudioTask,
    ZeroShotSounds,
    parameters=ZERO_SHOT,
    architectures="ClapModel",
    rows=RANKED_LABELS,
)
