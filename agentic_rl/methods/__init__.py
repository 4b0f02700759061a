"""The training methods, with one file or folder for each."""
