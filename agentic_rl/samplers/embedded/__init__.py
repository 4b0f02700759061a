"""A continuous-batching sampler on transformers' model classes."""
