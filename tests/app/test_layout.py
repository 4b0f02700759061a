import pytest

from agentic_rl.app.layout import fit_layout
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.models.registry import read_architecture
from tests.support.jobs import load_config, write_job

APART, HYBRID = "cluster.placement=disaggregated", "cluster.placement=hybrid"


@pytest.fixture
def fit(tiny, tmp_path):
    def fit(overrides, gpus=None, family="llama"):
        config = load_config(write_job(tmp_path, tiny(family)), overrides.split())
        available = AvailableDevices(DEVICES["cuda" if gpus else "cpu"], gpus)
        return fit_layout(config, read_architecture(tiny(family)), available)

    return fit


@pytest.mark.parametrize(
    ("overrides", "gpus", "trainer", "replicas"),
    [
        ("", None, Parallelism(), [[0]]),
        ("trainer.pipeline_parallel=2 cluster.devices=6", None, Parallelism(1, 2, data=3), [[0]]),
        ("rollout.replicas=2", None, Parallelism(data=2), [[0], [1]]),
        (f"{APART} rollout.tensor_parallel=2", None, Parallelism(), [[1, 2]]),
        ("rollout.tensor_parallel=4", (4, 4), Parallelism(data=8), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (APART, (4,), Parallelism(data=2), [[2], [3]]),
        (HYBRID, None, Parallelism(), [[0], [1]]),
        (HYBRID, (4,), Parallelism(data=3), [[0], [1], [2], [3]]),
        (
            f"{HYBRID} cluster.trainer_devices=4 rollout.replicas=2 rollout.tensor_parallel=2",
            (6,),
            Parallelism(data=4),
            [[2, 3], [4, 5]],
        ),
        (
            f"{APART} trainer.tensor_parallel=2",
            (6,),
            Parallelism(2, data=2, sequence=True),
            [[4], [5]],
        ),
    ],
)
def test_spare_devices_go_to_data_parallelism_and_replicas(fit, overrides, gpus, trainer, replicas):
    layout = fit(overrides, gpus)
    assert layout.trainer == trainer
    assert [list(layout.replica_devices(r)) for r in range(layout.replicas)] == replicas


def test_experts_are_shared_out_among_data_parallel_ranks(fit):
    layout = fit("trainer.expert_parallel=2", family="qwen3-moe")
    assert layout.trainer == Parallelism(data=2, expert=2)


@pytest.mark.parametrize(
    ("overrides", "gpus", "replicas", "engines"),
    [
        ("rollout.expert_parallel=2", None, 1, 2),
        ("rollout.expert_parallel=4 rollout.tensor_parallel=2", (2, 2, 2, 2), 2, 4),
        (f"{APART} rollout.expert_parallel=4", (4, 4), 1, 4),
        ("rollout.tensor_parallel=4 rollout.backend=vllm", (2, 2), 1, 1),
    ],
)
def test_a_replica_has_an_engine_for_each_tensor_group_and_may_span_nodes(
    fit, overrides, gpus, replicas, engines
):
    layout = fit(overrides, gpus, "qwen3-moe")
    assert (layout.replicas, layout.engines) == (replicas, engines)


@pytest.mark.parametrize(
    ("overrides", "gpus", "message"),
    [
        ("rollout.expert_parallel=3", None, "expert_parallel is 3, .* model's 4 expert"),
        ("rollout.expert_parallel=4", (2,), r"need 4 .* x rollout.expert_parallel"),
        ("rollout.tensor_parallel=4", (3, 1), "4 devices on one node, or as many on each"),
        (
            "rollout.tensor_parallel=2 rollout.expert_parallel=4",
            (3, 1),
            r"2 devices on one node \(",
        ),
    ],
)
def test_a_replica_that_cannot_fit_is_refused(fit, overrides, gpus, message):
    with pytest.raises(UserError, match=message):
        fit(f"rollout.backend=vllm {overrides}", gpus, "qwen3-moe")


@pytest.mark.parametrize(
    ("overrides", "gpus", "message"),
    [
        ("cluster.devices=4", (2,), r"needs 4 GPU\(s\), and 2 are free"),
        ("trainer.tensor_parallel=2", (1,), "needs a multiple of 2 devices.*and has 1"),
        (APART, (1,), "and has 0 beside the samplers' 1"),
        ("rollout.replicas=2 rollout.tensor_parallel=2", (2,), "samplers need 4 .* run has 2"),
        ("rollout.tensor_parallel=2", (3, 1), r"2 devices on one node.*\(3, 1\) free"),
        ("rollout.tensor_parallel=3", None, "does not divide the model's 4 attention heads"),
        ("trainer.tensor_parallel=8", None, "does not divide the model's 4 attention heads"),
        ("trainer.pipeline_parallel=3", None, "is 3, which is more than the model's 2 layers"),
        ("trainer.expert_parallel=2", None, "does not divide the model's 1 expert"),
        (f"{HYBRID} cluster.trainer_devices=3 rollout.tensor_parallel=2", (6,), "it can be 2, 4$"),
        (f"{HYBRID} cluster.trainer_devices=1 rollout.replicas=2", (4,), "it can be 2, 3$"),
        (HYBRID, (1,), "at least one, and no device unused; see cluster.devices"),
        ("trainer.virtual_pipeline_parallel=2", None, "needs trainer.pipeline_parallel"),
    ],
)
def test_a_layout_that_cannot_fit_is_refused(fit, overrides, gpus, message):
    with pytest.raises(UserError, match=message):
        fit(overrides, gpus)
