"""The logger that AgentSDK's example plugins import."""

import logging
from functools import partialmethod


class Loggers:
    """Logs to standard error. A message may name the `iteration` that it is about, of `steps`."""

    def __init__(self, name: str = "root", logger_level: int = logging.INFO) -> None:
        self.logger = logging.getLogger(f"agentic_rl.plugin.{name}")
        self.logger.setLevel(logger_level)
        self.logger.propagate = False
        if not self.logger.handlers:
            self.logger.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter(f"%(levelname)s {name}: %(message)s"))

    def _log(
        self, level: int, msg: object, iteration: int | None = None, steps: int | None = None
    ) -> None:
        self.logger.log(level, "%s%s", "" if iteration is None else f"{iteration}/{steps}: ", msg)

    debug = partialmethod(_log, logging.DEBUG)
    info = partialmethod(_log, logging.INFO)
    warning = partialmethod(_log, logging.WARNING)
    error = partialmethod(_log, logging.ERROR)
