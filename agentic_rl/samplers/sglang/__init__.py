"""The sampler on SGLang, whose processes run in an environment of their own."""
