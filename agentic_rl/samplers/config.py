"""The config's `rollout` section, and the registry of samplers."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.section import (
    IF_APART,
    IF_NO_EVAL,
    IF_NO_TASKS,
    IF_REMOTE,
    NEEDS_SAMPLER,
    Amount,
    Auto,
    Count,
    Fraction,
    Names,
    NotAFlag,
    OnlyFor,
    Positive,
    Registry,
    Resume,
    Section,
    Size,
    UnusedIf,
)
from agentic_rl.samplers.sglang.options import OPTIONS as SGLANG_OPTIONS
from agentic_rl.samplers.vllm.options import option_problems

SAMPLERS = Registry(
    "rollout.backend",
    {
        "embedded": "samplers.embedded.backend:Embedded",
        "sglang": "samplers.sglang.backend:Sglang",
        "vllm": "samplers.vllm.backend:Vllm",
    },
    public_base="SamplerBackend",
)
_AUTO_REPLY_TOKENS = 32768  # a thinking model may need that many
_FOR_SAMPLER = OnlyFor("rollout.backend")
_IF_GIVEN = UnusedIf("is_given", because="each row is one episode")
_SleepLevel = Annotated[Literal["auto", 1, 2], NotAFlag]


class RolloutConfig(Section):
    backend: Annotated[str, SAMPLERS.annotation("auto", "remote"), Names.CODE] = "auto"
    replay: Annotated[Path | None, Names.FILE, Resume.FIXED] = None
    tasks_per_step: Annotated[Size, IF_NO_TASKS] = 4
    group_size: Annotated[Size, _IF_GIVEN, IF_NO_TASKS] = 8
    max_new_tokens: Annotated[Size | Auto, Resume.RESCORES] = "auto"
    min_new_tokens: Annotated[Count, Resume.RESCORES, IF_REMOTE] = 0
    max_context_tokens: Annotated[Size | Auto, Resume.RESCORES, IF_REMOTE] = "auto"
    max_prompt_tokens: Annotated[Size | None, Resume.RESCORES] = None
    temperature: Annotated[Positive, Resume.RESCORES_TRAINING] = 1.0
    top_k: Annotated[Size | None, Resume.RESCORES, IF_REMOTE] = None
    top_p: Annotated[Fraction, Resume.RESCORES] = 1.0
    min_p: Annotated[Fraction, Resume.RESCORES, IF_REMOTE] = 0.0
    eval_temperature: Annotated[Amount | Auto, Resume.RESCORES_HELD_OUT, IF_NO_EVAL] = "auto"
    eval_samples: Annotated[Size, Resume.RESCORES_HELD_OUT, IF_NO_EVAL] = 1
    workers: Size | Auto = "auto"
    max_episodes_per_worker: Size = 256
    replicas: Size | Auto = "auto"
    tensor_parallel: Annotated[Size, NEEDS_SAMPLER] = 1
    expert_parallel: Annotated[Size, NEEDS_SAMPLER] = 1
    sleep_level: Annotated[_SleepLevel, Resume.OPERATIONAL, _FOR_SAMPLER, IF_APART] = "auto"
    memory_fraction: Annotated[float, Field(gt=0, le=1), NotAFlag, _FOR_SAMPLER] = 0.8
    capture_graphs: Annotated[bool, _FOR_SAMPLER] = True
    share_prefixes: Annotated[bool, IF_REMOTE] = True
    engine_options: Annotated[dict[str, Any], NEEDS_SAMPLER] = {}
    python: Annotated[Path | None, Names.PROGRAM, Resume.OPERATIONAL, _FOR_SAMPLER] = None

    def conflicts(self) -> Iterator[str]:
        if self.min_new_tokens > self.reply_tokens:
            yield "rollout.min_new_tokens is more than rollout.max_new_tokens"
        if self.expert_parallel > 1 and self.expert_parallel % self.tensor_parallel:
            yield "rollout.expert_parallel must be 1 or a multiple of rollout.tensor_parallel"
        if self.backend in ("auto", "vllm"):  # a user's own back end has options of its own
            yield from option_problems(self.engine_options)
        elif self.backend == "sglang":
            yield from SGLANG_OPTIONS.problems(self.engine_options)

    @property
    def replica_size(self) -> int:
        """How many devices hold one copy of the model."""
        return max(self.tensor_parallel, self.expert_parallel)

    @property
    def replica_engines(self) -> int:
        """Each has its own requests and cache, and together they share out the experts."""
        return self.replica_size // self.tensor_parallel

    @property
    def is_remote(self) -> bool:
        return self.backend == "remote"

    @property
    def reply_tokens(self) -> int:
        """`max_new_tokens` as a number. `Config.with_reply_limit` fits `auto` to a local model."""
        return _AUTO_REPLY_TOKENS if self.max_new_tokens == "auto" else self.max_new_tokens

    @property
    def sampling(self) -> SamplingSettings:
        same = self.model_dump(include={"min_new_tokens", "temperature", "top_k", "top_p", "min_p"})
        return SamplingSettings(self.reply_tokens, **same)

    @property
    def eval_sampling(self) -> SamplingSettings:
        temperature = self.eval_temperature
        if temperature == "auto":  # greedy samples of one task would all be alike
            temperature = self.temperature if self.eval_samples > 1 else 0.0
        return replace(self.sampling, temperature=temperature)
