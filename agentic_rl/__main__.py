"""`python -m agentic_rl`."""

import sys

from agentic_rl.cli.main import main

sys.exit(main())
