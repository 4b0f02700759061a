import pytest

from agentic_rl.app.tasks import open_train_tasks
from agentic_rl.config.load import load_job
from agentic_rl.errors import UserError
from tests.support.hubs import hub
from tests.support.jobs import REPOSITORY, load_config, write_job

CONFIGS = REPOSITORY / "configs/hubs"


def test_a_hub_stands_for_the_data_and_the_agent():
    config = load_job(CONFIGS / "verifiers.yaml", [], usual={"agent.path": ""}).config
    assert (config.data.train, config.data.eval) == ("hub:train", "hub:eval")
    assert config.agent.path
    assert config.gateway.enabled
    assert config.hub.folder == REPOSITORY.resolve() / "examples/hubs"
    assert load_config(CONFIGS / "textarena.yaml", ["hub.eval_tasks=0"]).data.eval is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hub.env=null", "hub.env must name"),
        ("hub.name=reasoning-gym", "did you mean reasoning_gym"),
        ("agent.path=mine:solve", "leave out agent.path"),
        ("agent.setup=mine:open", "leave out agent.path"),
        ("gateway.enabled=false", "needs gateway.enabled"),
        ("hub.folder=nowhere", "hub.folder: .* does not exist"),
    ],
)
def test_a_bad_key_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config(CONFIGS / "verifiers.yaml", [override])


def test_it_takes_no_roles():
    with pytest.raises(UserError, match="cannot go with roles"):
        load_config(CONFIGS / "verifiers.yaml", ["roles.played_by={user: policy}"])


def test_a_hubs_tasks_need_a_hub(tmp_path):
    config = load_config(write_job(tmp_path, tmp_path, data={"train": "hub:train"}), [])
    with pytest.raises(UserError, match=r"hub:train need hub\.name"):
        open_train_tasks(config)


def test_held_out_options_change_only_what_they_name():
    config = hub("verifiers", "e", options={"a": {"b": 1, "c": 2}}, eval_options={"a": {"c": 3}})
    assert config.for_held_out().options == {"a": {"b": 1, "c": 3}}


def test_held_out_tasks_under_other_options_have_another_seed():
    assert hub("textarena", "e").for_held_out().seed == 0
    assert hub("textarena", "e", eval_options={"max_turns": 5}).for_held_out().seed != 0
