"""What every command prints in the same way."""

import sys


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
