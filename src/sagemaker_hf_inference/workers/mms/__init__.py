"""Workers under Multi Model Server."""
