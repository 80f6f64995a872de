"""Moved."""

from sagemaker_hf_inference.engines.substitutes import note_use, take_uses

note, take = note_use, take_uses
