"""From episodes to rows, to a prefix forest, to micro-batches."""
