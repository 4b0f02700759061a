"""A step: critique the groups whose attempts differ, and reconcile what they propose."""

from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Algorithm, Learned
from agentic_rl.errors import UserError
from agentic_rl.methods.config import Method
from agentic_rl.methods.library import LibraryFolder
from agentic_rl.methods.roles import check_roles
from agentic_rl.methods.training_free.edits import Edit, applied
from agentic_rl.methods.training_free.review import Critique, Reviewer, Stages, all_of
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.seeds import derive_seed


@dataclass
class TrainingFreeGrpo(Method, Algorithm[LibraryFolder]):
    trains_weights = takes_replay = takes_roles = can_be_stage = False
    used_keys = ("library", "cluster.device", "cluster.devices")
    ignored_keys = (
        *("trainer", "correction", "algorithm", "cluster", "rollout.workers"),
        *("run.save_every", "run.export_mcore", "run.profile_step"),
    )

    config: Config
    chat_model: ChatModel
    steps_done: int = 0
    has_reviewed: bool = False

    async def learn(self, groups: list[Group], roles: LibraryFolder) -> Learned:
        for group in groups:
            check_roles(group, self.config.algorithm.name, takes_roles=self.takes_roles)
        step, before, keys = self.steps_done + 1, roles.lessons, self.config.library
        sampling = replace(
            self.config.rollout.sampling, max_new_tokens=keys.max_new_tokens, min_new_tokens=0
        )
        seed = derive_seed(self.config.run.seed, "review", step)
        stages = Stages(Reviewer(self.chat_model, sampling), keys, before, seed)
        chosen = [group for group in groups if stages.is_instructive(group.graded, group)]
        critiques = await all_of(map(stages.critique, chosen))
        proposals = [edit for critique in critiques for edit in critique.edits or ()]
        edits = await stages.update(proposals) if proposals else []
        self.has_reviewed |= bool(stages.counts["answered"])
        if stages.counts["refused"] and not self.has_reviewed:  # the settings, and not one task
            raise UserError(f"the API refuses every review, as this {stages.last_flaw}")
        after = applied(edits, before) if edits else before
        roles.finish_step(step, after, _workings(groups, critiques, proposals, edits))
        self.steps_done = step
        if skipped := stages.counts["skipped"]:
            logger.warning(
                f"{skipped} review(s) had no usable reply. The last, a {stages.last_flaw}"
            )
        counts = {name: stages.counts[name] for name in ("tokens", "retried", "skipped")}
        counts |= {"lessons": len(after), "groups": len(chosen), "edits": len(edits or ())}
        return Learned({f"library/{name}": count for name, count in counts.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "has_reviewed": self.has_reviewed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self.has_reviewed = state["steps_done"], state["has_reviewed"]


def _workings(
    groups: list[Group], critiques: list[Critique], proposals: list[Edit], edits: list[Edit] | None
) -> dict[str, Any]:
    """By the name of the file. None stands for a review that was skipped."""
    return {
        "rollout.jsonl": [
            {"task": e.task, "status": e.status, "reward": e.reward, "messages": e.messages}
            for group in groups
            for e in group.episodes
        ],
        "single_rollout_summary.json": [
            {"task": episode.task, "reward": episode.reward, "summary": summary}
            for critique in critiques
            for episode, summary in zip(critique.group.graded, critique.summaries, strict=True)
        ],
        "single_query_critique.json": [
            {"task": c.group.episodes[0].task, "edits": _lines(c.edits)} for c in critiques
        ],
        "batch_update.json": {"proposals": _lines(proposals), "edits": _lines(edits)},
    }


def _lines(edits: list[Edit] | None) -> list[str] | None:
    return None if edits is None else list(map(str, edits))
