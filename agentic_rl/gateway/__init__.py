"""OpenAI's and Anthropic's HTTP APIs, onto an episode's model."""
