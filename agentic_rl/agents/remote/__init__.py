"""A model behind an OpenAI-compatible API. It gives no tokens, so its weights cannot be trained."""
