"""Running a user's agent and recording its exact tokens."""
