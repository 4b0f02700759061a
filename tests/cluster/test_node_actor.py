import subprocess
import sys

import pytest


@pytest.mark.slow
def test_it_imports_no_torch():
    code = "import sys, agentic_rl.cluster.node_actor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
