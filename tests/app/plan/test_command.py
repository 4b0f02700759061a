import re

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import write_job
from tests.support.true_size import save_config

pytestmark = pytest.mark.slow


def cluster(nodes, devices=8, gib=64):
    return f"--nodes {nodes} --devices-per-node {devices} --device-gib {gib}".split()


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, model, *words, status=0, **changes):
        job = write_job(tmp_path, save_config(tmp_path / "model", model, **changes))
        usual = ["cluster.device=auto", "rollout.max_new_tokens=4096", "rollout.group_size=8"]
        assert main([name, "--config-path", str(job), *usual, *words]) == status
        return capsys.readouterr()

    return run


def overrides(output):
    return dict(word.split("=") for word in output.out.splitlines()[-1].split())


def test_check_accepts_the_plan_for_32b_at_32k_on_32_devices(command):
    planned = command("plan", "qwen3-32b", *cluster(4))
    assert overrides(planned)["cluster.devices"] == "32"
    assert "if episodes have 32,768 tokens" in planned.out
    assert "--host-gib checks that" in planned.out
    assert "checkpoint 366.1 GiB" in planned.out  # 32.76e9 parameters of 12 bytes
    # Half of 61 GiB of weights leaves too little for a group's 8 GiB an episode.
    assert overrides(planned)["rollout.tensor_parallel"] == "4"
    assert re.search(r"cache +53\d,\d+ tokens on each engine, or 16 whole", planned.out)
    checked = command("check", "qwen3-32b", *cluster(4), *planned.out.splitlines()[-1].split())
    table = planned.out[planned.out.index("GiB on the") : planned.out.index("checkpoint")]
    assert table in checked.out


def test_check_refuses_a_job_that_needs_far_more_than_the_device_has(command):
    output = command("check", "qwen3-8b", *cluster(1, 1), "rollout.max_new_tokens=8192", status=1)
    errors = output.err
    assert "micro-batches of up to 36,862 tokens" in output.out  # a whole row, and an eighth
    assert (
        int(re.search(r"the train phase needs (\d+)\.\d GiB, and a device has 64", errors)[1]) > 137
    )
    assert "agentic_rl plan" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*cluster(1), "trainer.adam_on_host=false"], "no layout fits episodes of 32,768 tokens"),
        (cluster(8, 1), "With rollout.tensor_parallel=1, beside 61.0 GiB of weights"),
        ([*cluster(4), "trainer.pipeline_parallel=3"], "no layout suits the model"),
        ([*cluster(4), "--host-gib", "100"], "a node's host needs at least"),
    ],
)
def test_plan_says_why_nothing_fits(command, words, message):
    assert message in command("plan", "qwen3-32b", *words, status=1).err


def test_plan_keeps_what_the_command_line_fixes(command):
    fixed = "trainer={tensor_parallel: 1}"
    words = [*cluster(1, 2, 24), fixed, "rollout.max_context_tokens=8192", "rollout.group_size=2"]
    output = command("plan", "qwen3-8b", *words, num_hidden_layers=2)
    assert overrides(output)["trainer.tensor_parallel"] == "1"
    assert overrides(output)["trainer.pipeline_parallel"] == "2"
    assert "tensor 1 x pipeline 1 x data 2 would compute" in output.out


def test_plan_leaves_room_for_a_trainer_that_stays_beside_vllm(command):
    words = [*cluster(1, 4, 32), "rollout.max_context_tokens=8192", "trainer.offload=false"]
    values = overrides(command("plan", "qwen3-8b", *words, num_hidden_layers=2))
    assert float(values["rollout.memory_fraction"]) < 0.8
    del values["rollout.memory_fraction"]
    words += map("=".join, values.items())
    errors = command("check", "qwen3-8b", *words, status=1, num_hidden_layers=2).err
    assert "lower rollout.memory_fraction" in errors


def test_plan_moves_adam_to_the_host_if_nothing_else_fits(command):
    words = [*cluster(1, 1, 24), "rollout.max_context_tokens=8192"]
    output = command("plan", "qwen3-8b", *words, num_hidden_layers=2)
    assert overrides(output)["trainer.adam_on_host"] == "true"


def test_plan_takes_larger_samplers_to_spare_the_host_and_check_refuses_the_others(command):
    words = [*cluster(1, 2), "rollout.max_context_tokens=2048", "rollout.max_new_tokens=512"]
    words += ["--host-gib", "26", "trainer.tensor_parallel=2"]
    output = command("plan", "qwen3-8b", *words, num_hidden_layers=2)
    assert overrides(output)["rollout.tensor_parallel"] == "2"
    assert "it has 26.0, so the run will wait for each save" in output.out
    errors = command("check", "qwen3-8b", *words, status=1, num_hidden_layers=2).err
    # 1.63e9 parameters: 12 bytes of Adam, 2 offloaded and 2 in each sampler
    assert "a node's host needs at least 27.3 GiB, and has 26.0" in errors


def test_a_sampler_that_is_apart_needs_room_for_a_bucket(command):
    words = [*cluster(1, 2), "cluster.placement=disaggregated", "rollout.max_context_tokens=8192"]
    words += ["rollout.memory_fraction=0.96"]  # which leaves 0.56 GiB, and the embedding has 1.16
    errors = command("check", "qwen3-8b", *words, status=1, num_hidden_layers=1).err
    assert "the sync phase needs 64.6 GiB" in errors


def test_lora_fits_where_the_whole_model_does_not(command):
    words = [*cluster(1, 1, 32), "trainer.backend=hf", "rollout.max_context_tokens=8192"]
    words += ["rollout.memory_fraction=0.5"]
    assert (
        "no layout fits" in command("plan", "qwen3-8b", *words, status=1, num_hidden_layers=4).err
    )
    output = command("plan", "qwen3-8b", *words, "trainer.lora_rank=16", num_hidden_layers=4)
    assert "checkpoint 0.1 GiB" in output.out


def test_plan_passes_over_a_layout_that_repeats_prefixes(command):
    words = [*cluster(1, 2, 32), "rollout.group_size=16", "rollout.memory_fraction=0.5"]
    output = command("plan", "qwen3-8b", *words, num_hidden_layers=2)
    assert re.search(r"tensor 1 x pipeline 1 x data 2 would compute at least \d", output.out)
    assert overrides(output)["trainer.tensor_parallel"] == "2"
    assert float(re.search(r"sharing +the trainer computes ([\d.]+)x", output.out)[1]) <= 1.3


def test_plan_splits_only_as_a_teacher_can_be_split(command, tmp_path):
    sizes = {"num_hidden_layers": 2, "intermediate_size": 12287}
    teacher = save_config(tmp_path / "teacher", "qwen3-8b", **sizes)
    words = [*cluster(1, 2, 26), "rollout.max_context_tokens=8192", "rollout.group_size=2"]
    words += ["algorithm.name=opd", f"+distillation.teachers.large={teacher}"]
    values = overrides(command("plan", "qwen3-8b", *words, num_hidden_layers=2))
    assert (values["trainer.tensor_parallel"], values["trainer.pipeline_parallel"]) == ("1", "2")
