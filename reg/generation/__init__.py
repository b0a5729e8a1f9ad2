"""From a plan to words: the prompt, the generator and the decoding engines."""
