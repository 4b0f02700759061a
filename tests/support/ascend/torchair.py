"""torch_npu's graph compiler. The real MindSpeed imports it, and we never reach its uses."""

import sys
from unittest.mock import MagicMock

sys.modules[__name__] = MagicMock()
for part in (
    "ge",
    "ge_concrete_graph",
    "ge_concrete_graph.fx2ge_converter",
    "ge_concrete_graph.ge_graph",
):
    sys.modules[f"{__name__}.{part}"] = MagicMock()
