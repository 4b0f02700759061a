"""A finite verifiers taskset with a tool, and with faults on request."""

import os
import time

import verifiers.v1 as vf

__all__ = ["Lookups"]


class Book(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "book"

    @vf.tool
    def double(self, number: int) -> str:
        """Double a number."""
        return f"it is {2 * number}"


class Row(vf.TaskData):
    answer: str


class Lookup(vf.Task[Row]):
    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        if trace.last_reply == "raise":
            raise RuntimeError("the grader broke")
        if trace.last_reply == "hang":
            time.sleep(600)
        if trace.last_reply == "die":
            os._exit(1)
        return float(self.data.answer in trace.last_reply)

    @vf.metric
    async def secrets(self) -> float:
        return sum(name in os.environ for name in ("KEPT_API_KEY", "PASSED_API_KEY"))


class Keys(vf.TasksetConfig):
    first: int = 0
    has_book: bool = False


class Lookups(vf.Taskset[Lookup, Keys]):
    def load(self):
        for n in [*range(self.config.first, self.config.first + 10)] * 2:
            row = Row(prompt=f"Double {n}.", system_prompt="Be brief.", answer=str(2 * n))
            yield Lookup(row, self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Book(vf.SharedToolsetConfig())] if config.has_book else []


if __name__ == "__main__":
    Book.run()
