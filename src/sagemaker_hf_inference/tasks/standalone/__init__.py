"""Serve a text encoder from the folder that `optimize` wrote, with neither torch nor transformers.

The tasks are the usual ones. They are given stand-ins for the pipeline, its tokenizer and its model.
"""
