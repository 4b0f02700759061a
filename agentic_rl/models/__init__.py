"""What is known of a model from its config, with one file for each family."""
