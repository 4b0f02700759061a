"""A model that the run hosts to score its episodes."""
