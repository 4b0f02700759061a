"""The sampler on vLLM's AsyncLLM."""
