"""The routes that vLLM returns, in our form."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from agentic_rl.core.routes import Experts, expert_dtype
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count
from agentic_rl.models.registry import family_of


@dataclass(frozen=True)
class RouteReader:
    model: PreTrainedConfig

    def __call__(self, given: Experts | None, tokens: int) -> Experts:
        """Drops the dense layers. vLLM leaves zeros there, and wherever it recorded nothing."""
        if given is None or len(given) < tokens:
            raise _missing(f"{tokens - (0 if given is None else len(given))} of a reply's tokens")
        dense = family_of(self.model).dense_layers
        dtype = expert_dtype(expert_count(self.model))
        experts: Experts = given[:tokens, dense:].astype(dtype, copy=False)
        if experts.shape[2] > 1 and (is_blank := experts[..., 0] == experts[..., 1]).any():
            raise _missing(f"some tokens in layer {dense + is_blank.any(0).argmax()}")
        return experts


def _missing(what: str) -> UserError:
    return UserError(
        f"vLLM did not record the experts of {what}; set trainer.replay_routes: false to train "
        "without them"
    )
