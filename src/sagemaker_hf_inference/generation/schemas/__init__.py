"""JSON schemas as libraries write them, rewritten into what llguidance can enforce."""
