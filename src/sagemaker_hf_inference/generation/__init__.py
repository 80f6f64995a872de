"""Text generation: the prompt, the generators that write tokens, and the text that is made of those."""
