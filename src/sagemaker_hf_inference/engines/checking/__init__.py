"""Whether an engine gives the original's answers."""
