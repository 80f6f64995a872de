"""Encoder-decoders on a CPU, through CTranslate2: T5, BART, Marian and their kin, and Whisper."""

import hashlib
import json
import threading
import weakref
from abc import abstractmethod
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.generation import Token, as_list
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.generation.generators.base import (
    ConvertedGenerator,
    ResolvedParams,
    Resources,
    Sequence,
    start_token_of,
)
from sagemaker_hf_inference.generation.generators.batches import BatchGenerator

_POLL_SECONDS = 0.025  # a step waits this long for a token, and then lets the worker take other requests
_TEXT_MODELS = (
    *(f"{name}ForConditionalGeneration" for name in ("T5", "MT5", "Bart", "MBart", "Pegasus")),
    "MarianMTModel",
)
_BEAMS = {"num_beams", "length_penalty", "early_stopping"}
_BANS = {"min_new_tokens", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"}
_FORCED = {"forced_bos_token_id", "forced_eos_token_id"}


class _CTranslate2Generator(BatchGenerator, ConvertedGenerator):
    """Runs each batch in a background thread, as CTranslate2 cannot pause one. That thread calls only the engine."""

    name = "ctranslate2"

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        super().__init__(resources.cache_tokens, resources.batch_size)
        self.precision = precision
        compute_type = {"fp32": "float32", "int8": "int8"}[precision]
        self._load_options = {"compute_type": compute_type, "intra_threads": resources.threads}
        self._thread = ThreadPoolExecutor(1, "ctranslate2")
        self._progress = threading.Event()  # set at each token, and at the end of a batch

    @staticmethod
    def version() -> str:
        return metadata.version("ctranslate2")

    @abstractmethod
    def _write(self, seqs: list[Sequence]) -> None: ...

    def _tokens_of(self, seq: Sequence) -> int:
        return seq.source_length + (seq.params.num_beams or 1) * seq.params.max_new_tokens

    def _may_start(self, key: Hashable) -> bool:
        return not self._running

    def _run(self, seqs: list[Sequence]) -> Coro[None]:
        future = self._thread.submit(self._write, seqs)
        future.add_done_callback(lambda _: self._progress.set())
        try:
            while not future.done():
                self._progress.wait(_POLL_SECONDS)
                self._progress.clear()
                yield None
            future.result()
        finally:
            future.cancel()


class TextGenerator(_CTranslate2Generator):
    """T5, BART and their kin. Its vocabulary is the token ids as text, so that no tokenizer's spelling matters."""

    honours = frozenset({*_BEAMS, *_BANS, *_FORCED, "renormalize_logits", "logprobs"})

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        import ctranslate2

        super().__init__(folder, model, precision, resources)
        self._translator = ctranslate2.Translator(str(folder), **self._load_options)
        self._start_token = int(json.loads((folder / "config.json").read_text())["decoder_start_token"])
        self._vocabulary = model.config.vocab_size

    @staticmethod
    def supports(model: Any) -> bool:
        shares_vocabulary = getattr(model.config, "share_encoder_decoder_embeddings", True)
        return type(model).__name__ in _TEXT_MODELS and shares_vocabulary and start_token_of(model) is not None

    @staticmethod
    def convert(model: Any, tokenizer: Any, precision: str, folder: Path) -> None:
        class Loader(type(_loader_for(model))):  # type: ignore[misc]
            def _remove_pad_weights(self, spec: Any) -> None:
                """Keep them, as Marian's probabilities would change."""

        # Only old configurations say these.
        model.config.normalize_before = hasattr(model.get_encoder(), "layer_norm")
        model.config.normalize_embedding = hasattr(model.get_encoder(), "layernorm_embedding")
        spec = Loader().get_model_spec(model.float())
        spec.decoder.start_from_zero_embedding = False
        tokens = list(map(str, range(model.config.vocab_size)))
        spec.register_source_vocabulary(tokens)
        spec.register_target_vocabulary(tokens)
        spec.config.decoder_start_token = spec.config.bos_token = str(start_token_of(model))
        spec.config.eos_token = spec.config.unk_token = str(model.config.eos_token_id)
        _save(spec, precision, folder)

    def _fits(self, seq: Sequence) -> bool:
        params, eos_ids = seq.params, seq.params.eos_token_id
        if seq.prompt != [self._start_token] or not eos_ids:
            return False
        banned = _banned_phrases(params)
        named = [seq.source.min(), seq.source.max(), *eos_ids, *(token for phrase in banned for token in phrase)]
        if not all(0 <= token < self._vocabulary for token in named):
            return False
        # With a forced token, the tokens come all at once and without their scores.
        if seq.options & _FORCED and (seq.stream or seq.logprobs is not None or params.max_new_tokens < 3):
            return False
        if as_list(params.forced_eos_token_id) not in ([], eos_ids[:1]):
            return False
        # It does not see the start token as part of a text.
        if any(phrase[:-1][:1] == seq.prompt for phrase in banned) or params.no_repeat_ngram_size == 1:
            return False
        # Its beams stop at the first full set of answers, and gain the probability of what was masked.
        has_same_beams = params.early_stopping is True and not seq.options & (_BANS | _FORCED)
        return not params.num_beams or has_same_beams or self.precision == "int8"

    def _write(self, seqs: list[Sequence]) -> None:
        params = seqs[0].params
        streams = not (params.num_beams or seqs[0].options & _FORCED)
        # The engine's thread drops the callback last. If that freed the engine, the thread would join itself and abort.
        progress = self._progress
        weak_seqs = list(map(weakref.ref, seqs))

        def on_token(step: Any) -> bool:
            seq = weak_seqs[step.batch_id]()
            assert seq
            if streams:
                seq.append(Token(step.token_id, step.log_prob))
                progress.set()
            return seq.is_done

        length = params.max_new_tokens - (params.forced_eos_token_id is not None)
        results = self._translator.translate_batch(
            [list(map(str, seq.source.tolist())) for seq in seqs],
            None if params.forced_bos_token_id is None else [[str(params.forced_bos_token_id)]] * len(seqs),
            **_beam_options(params),
            patience=1 if params.early_stopping is True else 2,
            no_repeat_ngram_size=params.no_repeat_ngram_size or 0,
            suppress_sequences=[list(map(str, phrase)) for phrase in _banned_phrases(params)] or None,
            end_token=params.eos_token_id,
            return_end_token=True,
            max_input_length=0,
            max_decoding_length=length,
            min_decoding_length=min(params.min_new_tokens or 0, length),
            return_scores=any(seq.logprobs is not None for seq in seqs),
            callback=None if params.num_beams else on_token,
        )
        for seq, result in zip(seqs, results, strict=True):
            if not streams:
                seq.finish_with([*map(int, result.hypotheses[0]), params.eos_token_id[0]])


class WhisperGenerator(_CTranslate2Generator):
    honours = frozenset(
        {*_BEAMS, "suppress_tokens", "begin_suppress_tokens", "return_timestamps", "max_initial_timestamp_index"}
    )

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        import ctranslate2

        super().__init__(folder, model, precision, resources)
        self._whisper = ctranslate2.models.Whisper(str(folder), **self._load_options)
        self._suppressed_at_start = json.loads((folder / "config.json").read_text())["suppress_ids_begin"] or []
        self._ids = {name: id for id, name in enumerate(json.loads((folder / "vocabulary.json").read_text("utf-8")))}
        self._shape = model.config.num_mel_bins, 2 * model.config.max_source_positions
        self._encoded: dict[bytes, Any] = {}  # encoder outputs, kept from language detection for the transcription

    @staticmethod
    def supports(model: Any) -> bool:
        return type(model).__name__ == "WhisperForConditionalGeneration"

    @staticmethod
    def convert(model: Any, tokenizer: Any, precision: str, folder: Path) -> None:
        if tokenizer is None:
            raise CompileError("its tokenizer is neither beside it nor in its folder")
        _save(_loader_for(model)(model.float(), tokenizer), precision, folder)

    def _fits(self, seq: Sequence) -> bool:
        params, prompt = seq.params, seq.prompt
        start, no_timestamps = self._ids["<|startoftranscript|>"], self._ids["<|notimestamps|>"]
        if seq.source.shape != self._shape:
            return False
        if is_language_sequence(seq):
            return self._whisper.is_multilingual
        if params.eos_token_id != [self._ids["<|endoftext|>"]] or prompt.count(start) != 1:
            return False
        if params.begin_suppress_tokens not in (None, self._suppressed_at_start):
            return False
        is_in_range = all(0 <= token < len(self._ids) for token in (*prompt, *(params.suppress_tokens or ())))
        has_no_text = all(start <= token <= no_timestamps for token in prompt[prompt.index(start) :])
        return is_in_range and has_no_text and bool(params.return_timestamps) == (prompt[-1] != no_timestamps)

    def _key_of(self, seq: Sequence) -> Hashable:
        if is_language_sequence(seq):
            return seq  # alone, so that no other's encoder pass holds up its transcription
        return super()._key_of(seq), seq.prompt.index(self._ids["<|startoftranscript|>"])

    def _write(self, seqs: list[Sequence]) -> None:
        from ctranslate2 import StorageView

        if is_language_sequence(first := seqs[0]):
            encoded = self._encoded[_digest(first)] = self._encode(first)
            while len(self._encoded) > 2 * self._batch_size:  # of callers who have left
                del self._encoded[next(iter(self._encoded))]
            language, _ = self._whisper.detect_language(StorageView.from_array(encoded))[0][0]
            first.finish_with([self._ids[language]])
            return
        # One at a time, as attention over a batch of windows takes much memory and is no quicker.
        windows = {seq: self._encode(seq) for seq in seqs if not seq.is_done}
        if not (seqs := [seq for seq in windows if not seq.is_done]):
            return
        params = first.params
        latest_start = params.max_initial_timestamp_index
        batch = np.concatenate([windows[seq] for seq in seqs])
        results = self._whisper.generate(
            StorageView.from_array(batch),
            [seq.prompt for seq in seqs],
            **_beam_options(params),
            # It writes half of this at most.
            max_length=params.max_new_tokens + max(params.max_new_tokens, len(first.prompt)),
            max_initial_timestamp_index=batch.shape[1] if latest_start is None else latest_start,
            suppress_blank=bool(params.begin_suppress_tokens),
            suppress_tokens=params.suppress_tokens or [],
        )
        for seq, result in zip(seqs, results, strict=True):
            seq.finish_with([*result.sequences_ids[0], *params.eos_token_id])

    def _encode(self, seq: Sequence) -> Any:
        from ctranslate2 import StorageView

        if (encoded := self._encoded.pop(_digest(seq), None)) is not None:
            return encoded
        return np.array(self._whisper.encode(StorageView.from_array(np.ascontiguousarray(seq.source[None]))))


def language_sequence(features: Any) -> Sequence:
    """A sequence whose one token is the language of a window. With no prompt, no other generator takes it."""
    return Sequence(ResolvedParams(max_new_tokens=1), source=features)


def is_language_sequence(seq: Sequence) -> bool:
    return not seq.prompt


def _banned_phrases(params: ResolvedParams) -> list[list[int]]:
    """`generate` passes over a bad word that is just an end token."""
    bad_words = [ids for ids in params.bad_words_ids or () if len(ids) > 1 or ids[0] not in params.eos_token_id]
    return [*([token] for token in params.suppress_tokens or ()), *bad_words]


def _beam_options(params: ResolvedParams) -> dict[str, Any]:
    return {
        "beam_size": params.num_beams or 1,
        "length_penalty": 1 if params.length_penalty is None else params.length_penalty,
    }


def _digest(seq: Sequence) -> bytes:
    return hashlib.sha256(seq.source.tobytes()).digest()


def _loader_for(model: Any) -> Any:
    """CTranslate2's reader for a kind of model. Its converter would load a folder, and we have the live model."""
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    return _MODEL_LOADERS[type(model.config).__name__]


def _save(spec: Any, precision: str, folder: Path) -> None:
    spec.validate()
    spec.optimize(quantization="int8" if precision == "int8" else None)
    spec.save(str(folder))
