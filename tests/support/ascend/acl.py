"""What Ray asks of CANN."""

from types import SimpleNamespace

rt = SimpleNamespace(get_device_count=lambda: (8, 0))


def get_soc_name():
    return "Ascend910B3"
