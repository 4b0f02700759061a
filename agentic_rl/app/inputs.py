"""Opening all that a config names, so that a bad input is found before Ray starts."""

from dataclasses import dataclass
from functools import partial

from agentic_rl.agent_runners import AgentSettings, UserAgent
from agentic_rl.app.model_inputs import ModelInputs, open_model
from agentic_rl.app.role_models import open_role_models
from agentic_rl.app.tasks import open_eval_tasks, open_train_tasks
from agentic_rl.config.schema import Config
from agentic_rl.core.loop import Rollouts
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from agentic_rl.hubs.agent import with_hub
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.loop.evaluation import Evaluation, evaluation_requests, held_out_metrics


@dataclass(frozen=True)
class Inputs:
    train_tasks: TaskSets
    eval_tasks: TaskSets
    agent_is_plugin: bool
    model: ModelInputs
    others: dict[str, ModelInputs]  # the local `roles.models`


def open_inputs(config: Config, *, downloads_weights: bool = True) -> Inputs:
    """The model comes last, as it may need a long download."""
    if config.data.eval and not config.agent.path:
        raise UserError("data.eval needs an agent.path")
    train_tasks, eval_tasks = open_train_tasks(config), open_eval_tasks(config.data.eval, config)
    is_plugin = bool(config.agent.path) and open_agent(config).is_plugin
    model = open_model(config, is_plugin=is_plugin, downloads_weights=downloads_weights)
    others = open_role_models(config, downloads_weights=downloads_weights)
    return Inputs(train_tasks, eval_tasks, is_plugin, model, others)


def open_agent(config: Config) -> UserAgent:
    return UserAgent(agent_settings(config))


def agent_settings(config: Config) -> AgentSettings:
    column, has_reward_model = config.data.prompt_column, bool(config.reward_model.path)
    agent = with_hub(config.agent, config.hub)
    return AgentSettings(agent, config.gateway, column, has_reward_model, config.roles)


def held_out_evaluation(config: Config, tasks: TaskSets, rollouts: Rollouts) -> Evaluation | None:
    if not tasks:
        return None
    requests = evaluation_requests(tasks, config.rollout, config.run.seed)
    measure = partial(held_out_metrics, tasks, Breakdown(config.data.metrics_by))
    return Evaluation(requests, rollouts, measure, bool(config.agent.group_reward))
