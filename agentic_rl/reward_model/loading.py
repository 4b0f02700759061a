"""Loading a reward model of either kind."""

from agentic_rl.reward_model.model import RewardModel, RewardModelSettings
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.backend import open_sampler


async def open_reward_model(settings: RewardModelSettings) -> RewardModel:
    with heavy_imports():
        from agentic_rl.reward_model.generative import GenerativeModel
        from agentic_rl.reward_model.scoring import ScoringModel

    if not settings.config.rubric:
        return ScoringModel(settings)
    return GenerativeModel(settings, await open_sampler(settings.folder, settings.engine))
