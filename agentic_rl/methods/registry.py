"""The built-in methods by name, and the config sections that are theirs."""

from agentic_rl.core.section import Registry, Section
from agentic_rl.methods.sft.config import SftConfig
from agentic_rl.methods.tempo.config import TempoConfig
from agentic_rl.methods.training_free.config import LibraryConfig

METHODS = Registry(
    "algorithm.name",
    {
        "grpo": "methods.grpo:Grpo",
        "dr_grpo": "methods.grpo:DrGrpo",
        "rloo": "methods.grpo:Rloo",
        "gspo": "methods.grpo:Gspo",
        "cispo": "methods.grpo:Cispo",
        "dapo": "methods.grpo:Dapo",
        "reinforce": "methods.reinforce:Reinforce",
        "reinforce_pp": "methods.reinforce:ReinforcePlusPlus",
        "reinforce_pp_baseline": "methods.reinforce:ReinforcePlusPlusBaseline",
        "ppo": "methods.ppo:Ppo",
        "sft": "methods.sft.method:Sft",
        "opd": "methods.distillation:Opd",
        "opsd": "methods.distillation:Opsd",
        "agent_opsd": "methods.distillation:AgentOpsd",
        "tempo": "methods.tempo.method:Tempo",
        "training_free_grpo": "methods.training_free.method:TrainingFreeGrpo",
    },
    public_base="GradientMethod",
)
DEFAULT_METHOD, DEFAULT_SERVED_METHOD = "grpo", "reinforce"


class MethodSections(Section):
    sft: SftConfig
    tempo: TempoConfig
    library: LibraryConfig
