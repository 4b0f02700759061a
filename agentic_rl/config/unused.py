"""Keys that were given a value which the run will not use."""

from collections.abc import Iterator
from operator import attrgetter

from agentic_rl.config.schema import REGISTRIES, Config, defaults, keys
from agentic_rl.core.section import OnlyFor, UnusedIf
from agentic_rl.runtime.log import logger


def warn_of_unused_keys(config: Config, *, agent_is_plugin: bool) -> None:
    for key, reason in unused_keys(config, agent_is_plugin=agent_is_plugin):
        logger.warning(f"{key} has no effect, as {reason}")


def unused_keys(config: Config, *, agent_is_plugin: bool) -> list[tuple[str, str]]:
    """Returns each such key, with the reason."""
    stages = [_unused_in(stage, agent_is_plugin) for stage in config.stage_configs()]
    # A stage's own `algorithm` is for it alone; any other key may serve another stage.
    found = {key: reason for own in stages for key, reason in own.items()}
    is_own = any(stage.algorithm for stage in config.curriculum.stages)
    return [
        (key, reason)
        for key, reason in found.items()
        if all(key in own for own in stages) or (is_own and key.startswith("algorithm."))
    ]


def _unused_in(config: Config, agent_is_plugin: bool) -> dict[str, str]:
    default = defaults() | {f"algorithm.{k}": v for k, v in config.method.default_keys.items()}
    return {
        key: reason
        for key, (_, marks) in keys().items()
        if attrgetter(key)(config) != default[key] and key not in REGISTRIES
        for reason in _reasons(key, marks, config, agent_is_plugin)
    }


def _reasons(key: str, marks: list[object], config: Config, agent_is_plugin: bool) -> Iterator[str]:
    """Yields each reason why the key has no effect, and the most general one last."""
    for mark in (mark for mark in marks if isinstance(mark, UnusedIf)):
        name = mark.attribute
        value = agent_is_plugin if name == "agent_is_plugin" else attrgetter(name)(config)
        if value in mark.values if mark.values else value:
            usual = f"there is no {name}" if value is None else f"{name} is {str(value).lower()}"
            yield mark.because.format(c=config) or usual
    for chooser, component in config.components().items():
        is_ignored = not {key, key.partition(".")[0]}.isdisjoint(component.ignored_keys)
        if (is_ignored or OnlyFor(chooser) in marks) and not component.uses(key):
            yield f"{chooser} is {attrgetter(chooser)(config)}"
