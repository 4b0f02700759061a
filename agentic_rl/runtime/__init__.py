"""What any program needs of its machine: files, the user's code, seeds, timers and redaction."""
