"""A path that AgentSDK's example plugins import from."""
