"""Moved."""

from sagemaker_hf_inference.engines.substitutes import WatchedEngine

GuardedEngine = WatchedEngine
