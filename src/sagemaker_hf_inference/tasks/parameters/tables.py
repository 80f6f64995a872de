"""Each pipeline's parameters and their values. None of them names code, a template or a file."""

import json
import string
from typing import Any

from sagemaker_hf_inference.core.checks import (
    FLAG,
    STOP_TEXTS,
    Check,
    for_callers,
    list_of,
    matching,
    never_null,
    number,
    object_of,
    one_of,
    pair_of,
    text,
    whole,
)

Known = dict[str, Check]

_CACHES = ("dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "offloaded", "offloaded_static")
TOKEN_IDS_LOOKED_UP = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")


def _each(names: str, check: Check) -> Known:
    return dict.fromkeys(names.split(), check)


def _is_label_format(value: Any) -> bool:
    """Whether `value.format(label)` only inserts the label. A format can also read attributes, or pad to gigabytes."""
    try:
        fields = [part[1:] for part in string.Formatter().parse(value) if part[1] is not None]
    except ValueError:
        return False
    return fields == [("", "", None)] or (0 < len(fields) <= 10 and set(fields) == {("0", "", None)})


def _is_grammar(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("type") not in ("json", "json_schema", "regex"):
        return False
    is_text = isinstance(source := value.get("value"), str)
    is_schema = isinstance(source, dict) and value["type"] != "regex"
    return (is_text or is_schema) and text().accepts(json.dumps(source, ensure_ascii=False, default=str))


SEED = whole(0, 2**64 - 1)
_ID = whole(0)
_IDS = list_of(_ID, 10_000)
_PHRASES = list_of(list_of(_ID, 100, 1), 1000)
_FRACTION = number(0, 1)
_TEMPERATURE = number(0, 0) | number(1e-6)  # a lower one makes the scores infinite
_NAME = text(100)
SCALAR = FLAG | number(-1e6) | text()
_TOP_K = {"top_k": whole()}
SCORE_FUNCTION = {"function_to_apply": one_of("sigmoid", "softmax", "none", any_case=True)}
_TRUNCATION = FLAG | one_of("longest_first", "only_first", "only_second", "do_not_truncate")
_PADDING = FLAG | one_of("longest", "max_length", "do_not_pad")
_DATA = list_of(Check("an object", lambda value: isinstance(value, dict)), 1000)  # for a chat template to print
_LABEL = text(1000) | whole(-(2**31))
MEDIA_LABELS = list_of(_LABEL, 4096, 1)  # these go through the model as one batch
WORD_BOXES = list_of(pair_of(text(1000), list_of(whole(0, 1000), 4, 4)), 100_000)
_LABEL_FORMAT = Check(
    "a text with {} where the label goes, and no other braces",
    lambda value: text(1000).accepts(value) and _is_label_format(value),
)
_OPENED = Check("a file", lambda value: True)  # the task decodes it

COMMON = {"batch_size": whole(), "num_workers": whole(0)}
LENGTH = {"truncation": _TRUNCATION, "max_length": whole(2)}
TRUNCATION_SIDE = {"truncation_side": one_of("left", "right")}  # only our own tasks know it
_FITTING = {**LENGTH, "padding": _PADDING}
TOKENIZE = {
    **_FITTING,
    **never_null(_each("add_special_tokens split_special_tokens verbose return_length", FLAG)),
    **_each("return_token_type_ids return_attention_mask return_special_tokens_mask return_offsets_mapping", FLAG),
    "return_overflowing_tokens": FLAG,
    "padding_side": one_of("left", "right"),
    "pad_to_multiple_of": whole(1, 1024),
    "stride": whole(0, 512),
}
_WATERMARK = {
    "greenlist_ratio": _FRACTION,
    "bias": number(-1000, 1000),
    "hashing_key": whole(0),
    "seeding_scheme": one_of("lefthash", "selfhash"),
    "context_width": whole(1, 100),
}
GENERATE = {
    **_each("max_new_tokens max_length prefill_chunk_size", whole()),
    **never_null(_each("num_beams num_return_sequences num_beam_groups", whole())),
    **never_null({"length_penalty": number(-50, 50), "decoder_start_token_id": _ID}),
    **_each("min_new_tokens min_length top_k", whole(0)),
    **_each("do_sample use_cache renormalize_logits remove_invalid_values token_healing low_memory", FLAG),
    **_each("return_dict_in_generate output_scores output_logits output_attentions output_hidden_states", FLAG),
    **_each("disable_compile use_mtp", FLAG),
    **_each("top_p min_p top_h typical_p epsilon_cutoff eta_cutoff penalty_alpha diversity_penalty max_time", number()),
    **_each("repetition_penalty encoder_repetition_penalty", number(1e-3, 1e3)),
    **_each("no_repeat_ngram_size encoder_no_repeat_ngram_size", whole(0, 1000)),
    **_each("prompt_lookup_num_tokens max_matching_ngram_size num_assistant_tokens", whole(1, 100)),
    **_each("bos_token_id forced_bos_token_id", _ID),
    **_each("eos_token_id forced_eos_token_id", _ID | list_of(_ID, 100, 1)),
    **_each("suppress_tokens begin_suppress_tokens", _IDS),
    "pad_token_id": whole(-1),
    "guidance_scale": number(-50, 50),
    "bad_words_ids": _PHRASES,
    "sequence_bias": list_of(pair_of(list_of(_ID, 100, 1), number(float("-inf"))), 1000),
    "exponential_decay_length_penalty": pair_of(whole(0), number(0, 2)),
    "temperature": _TEMPERATURE,
    "early_stopping": FLAG | one_of("never"),
    "stop_strings": STOP_TEXTS,
    "watermarking_config": object_of(never_null(_WATERMARK)),
    "cache_implementation": for_callers(one_of(*_CACHES)),
    "trust_remote_code": for_callers(Check("false, as a request cannot run code", lambda value: not value)),
}
_GENERATE_TEXT = GENERATE | {"return_dict_in_generate": Check("false for this task", lambda value: not value)}
_RETURN = _each("return_full_text return_tensors return_text clean_up_tokenization_spaces skip_special_tokens", FLAG)
CHAT = {"tools": _DATA, "documents": _DATA, "continue_final_message": FLAG | _NAME}
_WHISPER = {
    **_each("is_multilingual condition_on_prev_tokens return_token_timestamps return_segments", FLAG),
    **_each("compression_ratio_threshold logprob_threshold no_speech_threshold", number(-1e6)),
    "temperature": _TEMPERATURE | list_of(_TEMPERATURE, 10, 1),
    "language": _NAME,
    "tgt_lang": _NAME,
    "task": one_of("transcribe", "translate"),
    "prompt_condition_type": one_of("first-segment", "all-segments"),
    "forced_decoder_ids": list_of(pair_of(_ID, _ID | Check("null", lambda value: value is None)), 10, 1),
    "return_timestamps": FLAG | one_of("word", "char"),
}
_BEAM_DECODER = {
    "beam_width": whole(1, 2000),
    "hotwords": list_of(_NAME, 1000),
    **_each("beam_prune_logp token_min_logp hotword_weight alpha beta unk_score_offset", number(-1000, 1000)),
}
_SIZE = object_of(_each("height width shortest_edge longest_edge", whole(1, 4096)))
_SCALE = Check(
    "a number with a decimal point, from 0.001 to 1000", lambda value: type(value) is float and 1e-3 <= value <= 1e3
)
_MEAN = _SCALE | Check("0.0", lambda value: type(value) is float and value == 0)
_PROCESS_IMAGES = {
    **_each("do_resize do_rescale do_normalize do_center_crop do_convert_rgb do_pad", FLAG),
    **_each("size crop_size", _SIZE),
    "image_mean": _MEAN | list_of(_MEAN, 4, 1),
    "image_std": _SCALE | list_of(_SCALE, 4, 1),
    "rescale_factor": _SCALE,
    "resample": whole(0, 5),
}
_PROCESS = {
    **_PROCESS_IMAGES,
    **_each("do_image_splitting do_pan_and_scan use_audio_in_video load_audio_from_video do_sample_frames", FLAG),
    **_each("min_pixels max_pixels", whole(1, 4096**2)),
    "num_frames": whole(1, 1024),
    "fps": number(0, 60),
}
_MULTIMODAL = {
    "max_new_tokens": whole(),
    "generate_kwargs": object_of(GENERATE),
    **_RETURN,
    **CHAT,
    **TOKENIZE,
    **_PROCESS,
    **_each("images videos audio", _OPENED),
    "text": Check("a text, or a list of texts or messages", lambda value: isinstance(value, str | list)),
    "stop_sequence": STOP_TEXTS,
    "add_generation_prompt": FLAG,
    "processor_kwargs": object_of(TOKENIZE | _PROCESS),
}
_SPEAK = {
    **GENERATE,
    **{f"{part}_{name}": check for part in ("semantic", "coarse", "fine") for name, check in GENERATE.items()},
    **_each("threshold minlenratio min_eos_p", _FRACTION),
    **_each("speaker_id spkr_id", _ID),
    "maxlenratio": number(0, 100),
    "speaking_rate": number(0.1, 10),
    "speaker": _NAME,
    "tgt_lang": _NAME,
    "output_audio": FLAG,
}
_VOICE = for_callers(
    matching(r"(v2/)?[a-z]{2}_speaker_\d+|announcer", "a voice of the model's, such as v2/en_speaker_6")
)
# Clients of Hugging Face's hosted API send these, which mean nothing here.
_HOSTED_API = _each("wait_for_model use_cache", FLAG)
_WINDOWS = {
    **_HOSTED_API,
    **_each("top_k topk", whole(1, 1000)),
    **_each("max_answer_len max_question_len", whole()),
    **_each("handle_impossible_answer align_to_words", FLAG),
    **_FITTING,
    "doc_stride": whole(0),
    "max_seq_len": whole(8),
}
_TESSERACT_OPTIONS = r"(\s*(--psm \d+|--oem \d|--dpi \d+|-c preserve_interword_spaces=[01]))*\s*"
_OFF = Check("false, as it is not supported", lambda value: value is False)
OF_TEXT_GENERATION_INFERENCE = {
    **_each("presence_penalty frequency_penalty", number(-2, 2)),
    **_each("watermark decoder_input_details", _OFF),
    "adapter_id": Check("null, as there are no adapters", lambda value: False),
    "best_of": whole(1, 1),
    "details": FLAG,
    "grammar": Check('an object with a "type", json or regex, and a "value" of up to 100000 characters', _is_grammar),
    "stop_sequences": STOP_TEXTS,
    "top_n_tokens": whole(0, 20),
    "truncate": whole(1, 2**20),
}
_OUR_OWN = {"stop": STOP_TEXTS, "seed": SEED, **OF_TEXT_GENERATION_INFERENCE}
_TEXT_TO_TEXT = {
    **_GENERATE_TEXT,
    **_OUR_OWN,
    **_each("return_tensors return_text clean_up_tokenization_spaces", FLAG),
    **never_null({"max_length": whole()}),
    "stop_sequence": text(128, 1),
    "truncation": _TRUNCATION,
}

# By the name of a pipeline's class, less "Pipeline".
_ON_TEXT: dict[str, Known] = {
    "TextClassification": {
        **_HOSTED_API,
        **_TOP_K,
        **SCORE_FUNCTION,
        **TOKENIZE,
        **_each("return_all_scores is_split_into_words", FLAG),
        "return_tensors": FLAG | _NAME,
    },
    "ZeroShotClassification": {
        **_HOSTED_API,
        "candidate_labels": text(1_000_000) | list_of(text() | whole(-(2**31)), 2**31 - 1, 1),
        "hypothesis_template": for_callers(_LABEL_FORMAT),
        **_each("multi_label multi_class", FLAG),
        **_FITTING,
        **_TOP_K,
    },
    "TokenClassification": {
        "aggregation_strategy": one_of("none", "simple", "first", "average", "max", any_case=True),
        "ignore_labels": list_of(_NAME, 1000),
        **_each("grouped_entities ignore_subwords is_split_into_words", FLAG),
        "stride": whole(0),
        "delimiter": text(10),
    },
    "QuestionAnswering": _WINDOWS,
    "FillMask": {**_TOP_K, "targets": _NAME | list_of(_NAME, 10_000), "tokenizer_kwargs": object_of(TOKENIZE)},
    "FeatureExtraction": {
        **_HOSTED_API,
        **_FITTING,
        "tokenize_kwargs": object_of(TOKENIZE),
        "return_tensors": FLAG | _NAME,
    },
    "TextGeneration": {
        **GENERATE,
        **_OUR_OWN,
        **_RETURN,
        **CHAT,
        "stop_sequence": STOP_TEXTS,
        "prefix": text(),
        "handle_long_generation": one_of("hole"),
        "truncation": _TRUNCATION,
        "padding": _PADDING,
        "add_special_tokens": FLAG,
        "tokenizer_encode_kwargs": object_of(TOKENIZE),
    },
    "Text2TextGeneration": _TEXT_TO_TEXT,
    "Translation": _TEXT_TO_TEXT | _each("src_lang tgt_lang", _NAME),
    "TableQuestionAnswering": {
        "query": text() | list_of(text(), 1000, 1),
        "sequential": FLAG,
        "padding": _PADDING,
        "truncation": _TRUNCATION | one_of("drop_rows_to_fit"),
    },
    "TextToAudio": {
        **_each("forward_params generate_kwargs", object_of(_SPEAK)),
        **_each("preprocess_params processor_kwargs", object_of({**TOKENIZE, "voice_preset": _VOICE})),
    },
}
ON_FILES: dict[str, Known] = {
    "ImageClassification": {**_TOP_K, **SCORE_FUNCTION},
    "ImageFeatureExtraction": {
        **_each("pool return_tensors", FLAG),
        "image_processor_kwargs": object_of(_PROCESS_IMAGES),
    },
    "ZeroShotImageClassification": {
        "candidate_labels": MEDIA_LABELS,
        "hypothesis_template": _LABEL_FORMAT,
        "tokenizer_kwargs": object_of(TOKENIZE),
        **_TOP_K,
    },
    "ZeroShotAudioClassification": {"candidate_labels": MEDIA_LABELS, "hypothesis_template": _LABEL_FORMAT, **_TOP_K},
    "ZeroShotObjectDetection": {
        **_each("candidate_labels text_queries", text(1000) | MEDIA_LABELS | list_of(MEDIA_LABELS, 4096)),
        "threshold": _FRACTION,
        **_TOP_K,
    },
    "ObjectDetection": {"threshold": _FRACTION},
    "ImageSegmentation": {
        "subtask": one_of("semantic", "instance", "panoptic"),
        **_each("threshold mask_threshold overlap_mask_area_threshold", _FRACTION),
    },
    "MaskGeneration": {
        **_each("points_per_batch", whole(1, 1024)),
        **_each("points_per_crop crop_n_points_downscale_factor", whole(1, 128)),
        **_each("crop_overlap_ratio pred_iou_thresh stability_score_thresh crops_nms_thresh", _FRACTION),
        **_each("stability_score_offset mask_threshold max_hole_area max_sprinkle_area", number(-1e6)),
        **_each("output_rle_mask output_bboxes_mask", FLAG),
        "crops_n_layers": whole(0, 3),
    },
    "DepthEstimation": {},
    "KeypointMatching": {"threshold": _FRACTION},
    "ImageToImage": {},
    "ImageToText": {**_GENERATE_TEXT, "generate_kwargs": object_of(_GENERATE_TEXT), "prompt": text()},
    "VisualQuestionAnswering": {"question": text() | list_of(text(), 100, 1), **_TOP_K, **_FITTING},
    "DocumentQuestionAnswering": {
        **_WINDOWS,
        "question": text(),
        "word_boxes": WORD_BOXES,
        # These go on Tesseract's command line, where other options read and write files.
        "lang": for_callers(matching(r"[A-Za-z_+]{1,100}", "a Tesseract language, such as eng")),
        "tesseract_config": for_callers(matching(_TESSERACT_OPTIONS, "made of Tesseract's --psm, --oem and --dpi")),
    },
    "ImageTextToText": _MULTIMODAL,
    "AnyToAny": {**_MULTIMODAL, "generation_mode": one_of("text", "image", "audio")},
    "Decision": {},
    "AudioClassification": {**_TOP_K, **SCORE_FUNCTION},
    "AutomaticSpeechRecognition": {
        **GENERATE,
        **_WHISPER,
        **_each("ignore_warning return_language", FLAG),
        "generate_kwargs": object_of(GENERATE | _WHISPER),
        "prompt": text(10_000),
        "decoder_kwargs": object_of(_BEAM_DECODER),
        "chunk_length_s": number(0, 0) | number(1, 600),
        "stride_length_s": number(0, 300) | pair_of(number(0, 300), number(0, 300)),
    },
    "VideoClassification": {
        **_TOP_K,
        **SCORE_FUNCTION,
        "num_frames": whole(1, 1024),
        "frame_sampling_rate": whole(1, 1000),
    },
}
BY_KIND = {
    **{kind: COMMON | known for kind, known in _ON_TEXT.items()},
    **{kind: COMMON | known | {"timeout": number()} for kind, known in ON_FILES.items()},
}
