"""Calls to web services and to models' APIs, for agents, tools and graders alike."""
