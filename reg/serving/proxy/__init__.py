"""REG in front of an LLM: a request goes on as it came, with guidance added, and its answer is checked."""
