"""All that touches vLLM's internals."""
