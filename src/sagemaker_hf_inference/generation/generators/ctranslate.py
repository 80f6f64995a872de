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
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.generation.generators.base import (
    ConvertedGenerator,
    Job,
    NewToken,
    Options,
    Resources,
    start_token_of,
)
from sagemaker_hf_inference.generation.generators.batches import BatchGenerator

_POLL_SECONDS = 0.025  # a step waits this long for a token, and then lets the worker take other requests
_TEXT_MODELS = (
    *(f"{name}ForConditionalGeneration" for name in ("T5", "MT5", "Bart", "MBart", "Pegasus")),
    "MarianMTModel",
)
# The rules that it can honour for text.
_BANNING_RULES = ("min_new_tokens", "no_repeat_ngram_size", "bad_words", "suppress")
_FORCING_RULES = ("forced_first", "forced_last")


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
    def _write(self, jobs: list[Job]) -> None: ...

    def _tokens_of(self, job: Job) -> int:
        assert job.options
        return job.source_length + job.options.beams * job.options.max_new_tokens

    def _may_start(self, key: Hashable) -> bool:
        return not self._running

    def _run(self, jobs: list[Job]) -> Coro[None]:
        future = self._thread.submit(self._write, jobs)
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
        loader = _loader_for(model)
        # Only old configurations say these.
        model.config.normalize_before = hasattr(model.get_encoder(), "layer_norm")
        model.config.normalize_embedding = hasattr(model.get_encoder(), "layernorm_embedding")
        loader._remove_pad_weights = lambda spec: None  # Marian's, which would change the probabilities
        spec = loader.get_model_spec(model.float())
        spec.decoder.start_from_zero_embedding = False
        tokens = list(map(str, range(model.config.vocab_size)))
        spec.register_source_vocabulary(tokens)
        spec.register_target_vocabulary(tokens)
        spec.config.decoder_start_token = spec.config.bos_token = str(start_token_of(model))
        spec.config.eos_token = spec.config.unk_token = str(model.config.eos_token_id)
        _save(spec, precision, folder)

    def accepts(self, job: Job) -> bool:
        options = job.options
        if not options or options.samples or job.logprobs or job.prompt != [self._start_token] or not options.ends:
            return False
        if not options.needs_only(*_BANNING_RULES, *_FORCING_RULES, "renormalize") or options.rules is None:
            return False
        rules, is_forced = options.rules, _is_forced(options)
        named = [*options.ends, *rules.get("suppress", ()), *(id for ids in rules.get("bad_words", ()) for id in ids)]
        if not all(0 <= token < self._vocabulary for token in (job.source.min(), job.source.max(), *named)):
            return False
        if is_forced and (job.logprobs is not None or options.max_new_tokens < 3):
            return False
        if "forced_last" in rules and rules["forced_last"] != (options.max_new_tokens, list(options.ends[:1])):
            return False
        # It does not see the start token as part of a text.
        begins_phrase = any(ids[:-1][:1] == job.prompt for ids in rules.get("bad_words", ()))
        if begins_phrase or rules.get("no_repeat_ngram_size") == 1:
            return False
        # Its beams stop at the first full set of answers, and gain the probability of what was masked.
        has_same_search = options.beams == 1 or (options.early_stopping is True and options.needs_only("renormalize"))
        return has_same_search or self.precision == "int8"

    def _write(self, jobs: list[Job]) -> None:
        options = jobs[0].options
        assert options and options.rules is not None
        rules = options.rules
        streams = options.beams == 1 and not _is_forced(options)
        # The engine's thread drops the callback last. If that freed the engine, the thread would join itself and abort.
        progress = self._progress
        weak_jobs = list(map(weakref.ref, jobs))

        def on_token(step: Any) -> bool:
            job = weak_jobs[step.batch_id]()
            assert job
            if streams and not job.is_done:
                job.write(NewToken(step.token_id, step.log_prob))
                progress.set()
            return job.is_done

        banned = [[token] for token in rules.get("suppress", ())]
        banned += [ids for ids in rules.get("bad_words", ()) if len(ids) > 1 or ids[0] not in options.ends]
        length = options.max_new_tokens - ("forced_last" in rules)
        results = self._translator.translate_batch(
            [list(map(str, job.source.tolist())) for job in jobs],
            [[str(rules["forced_first"])]] * len(jobs) if "forced_first" in rules else None,
            beam_size=options.beams,
            patience=1 if options.early_stopping is True else 2,
            length_penalty=options.length_penalty,
            no_repeat_ngram_size=rules.get("no_repeat_ngram_size", 0),
            suppress_sequences=[list(map(str, ids)) for ids in banned] or None,
            end_token=list(options.ends),
            return_end_token=True,
            max_input_length=0,
            max_decoding_length=length,
            min_decoding_length=min(rules.get("min_new_tokens", 0), length),
            return_scores=any(job.logprobs is not None for job in jobs),
            callback=on_token if options.beams == 1 else None,
        )
        for job, result in zip(jobs, results, strict=True):
            if not streams:
                job.write_all([*map(int, result.hypotheses[0]), options.ends[0]])


class WhisperGenerator(_CTranslate2Generator):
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

    def accepts(self, job: Job) -> bool:
        options = job.options
        start, no_timestamps = self._ids["<|startoftranscript|>"], self._ids["<|notimestamps|>"]
        if not options or job.source.shape != self._shape:
            return False
        if is_language_job(job):
            return self._whisper.is_multilingual
        if options.samples or job.logprobs is not None or options.ends != (self._ids["<|endoftext|>"],):
            return False
        if not options.needs_only("suppress", "suppress_first", "timestamps") or options.rules is None:
            return False
        rules = options.rules
        if job.prompt.count(start) != 1 or rules.get("suppress_first") not in (None, self._suppressed_at_start):
            return False
        is_in_range = all(0 <= token < len(self._ids) for token in (*job.prompt, *rules.get("suppress", ())))
        has_no_text = all(start <= token <= no_timestamps for token in job.prompt[job.prompt.index(start) :])
        return is_in_range and has_no_text and ("timestamps" in rules) == (job.prompt[-1] != no_timestamps)

    def _key_of(self, job: Job) -> Hashable:
        if is_language_job(job):
            return job  # alone, so that no other's encoder pass holds up its transcription
        return super()._key_of(job), job.prompt.index(self._ids["<|startoftranscript|>"])

    def _write(self, jobs: list[Job]) -> None:
        from ctranslate2 import StorageView

        if is_language_job(first := jobs[0]):
            encoded = self._encoded[_digest(first)] = self._encode(first)
            while len(self._encoded) > 2 * self._batch_size:  # of callers who have left
                del self._encoded[next(iter(self._encoded))]
            language, _ = self._whisper.detect_language(StorageView.from_array(encoded))[0][0]
            first.write_all([self._ids[language]])
            return
        # One at a time, as attention over a batch of windows takes much memory and is no quicker.
        windows = {job: self._encode(job) for job in jobs if not job.is_done}
        if not (jobs := [job for job in windows if not job.is_done]):
            return
        options = first.options
        assert options and options.rules is not None
        latest_start = options.rules.get("timestamps", {}).get("latest_start")
        batch = np.concatenate([windows[job] for job in jobs])
        results = self._whisper.generate(
            StorageView.from_array(batch),
            [job.prompt for job in jobs],
            beam_size=options.beams,
            length_penalty=options.length_penalty,
            # It writes half of this at most.
            max_length=options.max_new_tokens + max(options.max_new_tokens, len(first.prompt)),
            max_initial_timestamp_index=batch.shape[1] if latest_start is None else latest_start,
            suppress_blank="suppress_first" in options.rules,
            suppress_tokens=options.rules.get("suppress", []),
        )
        for job, result in zip(jobs, results, strict=True):
            job.write_all([*result.sequences_ids[0], *options.ends])

    def _encode(self, job: Job) -> Any:
        from ctranslate2 import StorageView

        if (encoded := self._encoded.pop(_digest(job), None)) is not None:
            return encoded
        return np.array(self._whisper.encode(StorageView.from_array(np.ascontiguousarray(job.source[None]))))


def language_job(features: Any) -> Job:
    """A job whose one token is the language of a window. With no prompt, no other generator takes it."""
    return Job(Options(1, rules=None), source=features)


def is_language_job(job: Job) -> bool:
    return not job.prompt


def _is_forced(options: Options) -> bool:
    return not options.needs_only(*_BANNING_RULES, "renormalize")


def _digest(job: Job) -> bytes:
    return hashlib.sha256(job.source.tobytes()).digest()


def _loader_for(model: Any) -> Any:
    """CTranslate2's reader for a kind of model. Its converter would load a folder, and we have the live model."""
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    return _MODEL_LOADERS[type(model.config).__name__]


def _save(spec: Any, precision: str, folder: Path) -> None:
    spec.validate()
    spec.optimize(quantization="int8" if precision == "int8" else None)
    spec.save(str(folder))
