"""A PyTorch model's own forward pass over several recordings, or over pictures and sounds with their labels.

These engines make their batches in `run_rows`, and wait for them there: a GPU has far more to do than the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.base import TOKENS, TOKENS_IN_A_PICTURE, Arrays, Signature

LABELS = "labels."  # begins the name of an array with a line for each label
WAVEFORM = "input_values"
TOKENS_IN_A_SECOND = 50
_SAMPLES_IN_A_TOKEN = 320
_MAX_JOINED_LABELS = 50  # in a row whose labels are not its batch-mates', which bounds those of a batch


class SoundEngine(TorchEngine):
    """Classifies sound, or gives CTC's scores for each frame. Only bare waveforms are ever padded."""

    def __init__(self, model: Any) -> None:
        # Other wav2vec2 models take their first layer's statistics over the padding too.
        may_pad = getattr(model.config, "feat_extract_norm", None) == "layer" and model.main_input_name == WAVEFORM
        super().__init__(model, Signature([], ["logits"], batching="any" if may_pad else "equal"))
        self.is_asynchronous = False

    def tokens_in(self, row: Arrays) -> int:
        is_waveform = WAVEFORM in row and row[WAVEFORM].ndim == 1
        return max(1, len(row[WAVEFORM]) // _SAMPLES_IN_A_TOKEN) if is_waveform else TOKENS_IN_A_PICTURE

    def can_join(self, first: Arrays, row: Arrays) -> bool:
        return self.signature.batching == "any" or _shapes(first) == _shapes(row)

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        if all(_shapes(row) == _shapes(rows[0]) for row in rows):
            batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            return [{"logits": logits} for logits in self.run(batch)["logits"]]
        import torch

        masks = [row.get("attention_mask", np.ones(len(row[WAVEFORM]), np.int32)) for row in rows]
        batch = {WAVEFORM: _padded([row[WAVEFORM] for row in rows], 0), "attention_mask": _padded(masks, 0)}
        logits = self.run(batch)["logits"]
        if logits.ndim == 2:
            return [{"logits": own} for own in logits]
        frames = self._model._get_feat_extract_output_lengths(torch.tensor(list(map(len, masks)))).tolist()
        return [{"logits": own[:count]} for own, count in zip(logits, frames, strict=True)]


class ZeroShotEngine(TorchEngine):
    """Scores pictures or sounds against labels, as CLIP and CLAP do. A label that several rows have is read once."""

    def __init__(self, model: Any, output: str, pad_id: int) -> None:
        super().__init__(model, Signature([], [output], pad_id=pad_id))
        self.is_asynchronous = False

    def can_join(self, first: Arrays, row: Arrays) -> bool:
        may_pad = self.signature.batching == "any" and LABELS + "attention_mask" in row

        def fits(name: str) -> bool:
            if not name.startswith(LABELS):
                return bool(row[name].shape == first[name].shape)
            is_few = max(len(row[name]), len(first[name])) <= _MAX_JOINED_LABELS
            same_width = row[name].shape[1] == first[name].shape[1]
            return np.array_equal(row[name], first[name]) or (is_few and (may_pad or same_width))

        return first.keys() == row.keys() and all(map(fits, row))

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        label_inputs = [name for name in rows[0] if name.startswith(LABELS)]
        labels: dict[bytes, tuple[int, Sequence[Any]]] = {}  # each one's column, and its line of each array
        columns = [
            [
                labels.setdefault(b"".join(line.tobytes() for line in lines), (len(labels), lines))[0]
                for lines in zip(*(row[name] for name in label_inputs), strict=True)
            ]
            for row in rows
        ]
        batch = {name: np.stack([row[name] for row in rows]) for name in rows[0] if name not in label_inputs}
        for place, name in enumerate(one.removeprefix(LABELS) for one in label_inputs):
            filler = self.signature.pad_id if name == TOKENS else 0
            batch[name] = _padded([lines[place] for _, lines in labels.values()], filler)
        (logits,) = self.run(batch).values()
        return [{"logits": logits[index, own]} for index, own in enumerate(columns)]


def _shapes(row: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in row.items()}


def _padded(lines: Sequence[Any], filler: int) -> Any:
    longest = max(map(len, lines))
    return np.stack([np.pad(line, (0, longest - len(line)), constant_values=filler) for line in lines])
