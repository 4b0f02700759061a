"""Making the policy that a config names, for an environment's spaces."""

import inspect

from agentic_rl.embodied.config import PolicyConfig
from agentic_rl.embodied.policies.base import ActionPolicy
from agentic_rl.embodied.policies.flow import Flow
from agentic_rl.embodied.policies.plain import Categorical, Gaussian, Squashed
from agentic_rl.embodied.spaces import Spaces
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_named


def make_policy(keys: PolicyConfig, spaces: Spaces, *, is_off_policy: bool) -> ActionPolicy:
    if spaces.choices and (is_off_policy or keys.has_flow):
        culprit = "sac and rlpd need" if is_off_policy else "a flow policy needs"
        raise UserError(f"{culprit} continuous actions, but the environment has {spaces}")
    if keys.path:
        return _own(keys.path, keys, spaces)
    _check_observations(keys.kind, spaces)
    if keys.kind == "vla":
        from agentic_rl.embodied.policies.vla import FlowVla, TokenVla  # it imports transformers

        return (FlowVla if keys.has_flow else TokenVla)(spaces, keys)
    if keys.kind == "flow":
        return Flow(spaces, keys)
    if is_off_policy:
        return Squashed(spaces, keys.chunk, keys.hidden)
    if spaces.choices:
        return Categorical(spaces, keys.chunk, keys.hidden)
    return Gaussian(spaces, keys.chunk, keys.hidden, keys.log_std)


def _check_observations(kind: str, spaces: Spaces) -> None:
    """No part of an observation is left out in silence."""
    problem = ""
    if spaces.has_instruction and kind != "vla":
        problem = "cannot read a text; use vla"
    elif kind == "mlp" and spaces.images:
        problem = "cannot see images; use cnn"
    elif kind in ("cnn", "vla") and not spaces.images:
        problem = "needs an image, which is a uint8 Box of height, width and channels"
    elif any(height <= 4 < channels for height, _, channels in spaces.images.values()):
        problem = "needs an image's channels to come last"
    elif kind == "vla" and any(channels != 3 for *_, channels in spaces.images.values()):
        problem = "needs RGB images"
    if problem:
        raise UserError(f"policy.kind: {kind} {problem}. The environment has {spaces}")


def _own(path: str, keys: PolicyConfig, spaces: Spaces) -> ActionPolicy:
    found = load_named(path, "policy.path")
    if not (isinstance(found, type) and issubclass(found, ActionPolicy)):
        raise UserError(f"policy.path: {path} must subclass agentic_rl.embodied.ActionPolicy")
    if missing := found.__abstractmethods__:
        raise UserError(f"policy.path: {path} must define {', '.join(sorted(missing))}")
    try:
        inspect.signature(found).bind(spaces, keys.chunk, **keys.options)
    except TypeError as error:
        raise UserError(f"policy.options: {path}(spaces, chunk, ...) {error}") from None
    return found(spaces, keys.chunk, **keys.options)
