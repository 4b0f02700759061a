"""Adding to the framework from one file, and that its parts do not know each other by name."""

import ast
import re
import shutil
import subprocess
import sys
from functools import cache

import grimp
import networkx
import pytest
import torch
from safetensors.torch import load_file

from agentic_rl.algorithms import updates
from agentic_rl.cli.main import main
from agentic_rl.models import registry
from tests.support import reference
from tests.support.jobs import REPOSITORY, read_lines, run, write_job
from tests.support.tiny import save_model
from tests.support.without_ray import run_without_ray

PACKAGE = REPOSITORY / "agentic_rl"
METHOD = f"{REPOSITORY}/examples/own_method/with_critic.py:TaughtActorCritic"
FAMILY = f"{REPOSITORY}/examples/own_family/mixtral.py:Mixtral"
SAMPLER = f"{REPOSITORY}/tests/support/own_sampler.py:Plain"


def assert_it_trained_what_was_sampled(run_dir):
    rows = [row for row in read_lines(run_dir / "metrics.jsonl") if row["step"]]
    assert len(rows) > 1
    assert all(row["logprob_gap/max"] < 1e-4 < row["policy/grad_norm"] for row in rows)
    return rows


def taught_job(folder, tiny, **sections):
    algorithm = {"name": METHOD, "options": {"imitation": 50.0}}
    teachers = {"teachers": {"big": str(tiny("qwen2"))}}
    return write_job(folder, tiny(), algorithm=algorithm, distillation=teachers, **sections)


@pytest.mark.slow
def test_a_method_with_a_critic_a_teacher_and_a_column_on_a_sampler_of_ones_own(tiny, tmp_path):
    job = taught_job(tmp_path, tiny, rollout={"backend": SAMPLER}, critic={"lr": 1e-3})
    assert run(job).stderr == ""
    rows = assert_it_trained_what_was_sampled(tmp_path / "run")
    assert all(row["critic/grad_norm"] > 0 < row["own/pull"] for row in rows)
    saved = (path.name for path in (tmp_path / "run/checkpoints/step_000002").glob("*/"))
    assert sorted(saved) == ["critic", "policy"]


@pytest.mark.slow
def test_a_column_of_ones_own_reaches_the_loss_with_its_tokens(tiny, tmp_path, monkeypatch):
    run_without_ray(monkeypatch)
    seen, update = [], updates.UpdateLog.passed
    monkeypatch.setattr(
        updates.UpdateLog, "passed", lambda *a, **k: (seen.append(a), update(*a, **k))
    )
    job = taught_job(tmp_path, tiny, trainer={"micro_batch_tokens": 1}, run={"steps": 1})
    assert main(["--config-path", str(job)]) == 0

    [(_, batch, _)], model, loss = seen, reference.load(tiny()), 0
    teacher, sizes = reference.load(tiny("qwen2")), [len(row.actions) for row in batch.rows]
    for row, advantages in zip(batch.rows, batch.columns.advantages.split(sizes), strict=True):
        ids = torch.from_numpy(row.tokens)
        own, taught = (
            (m(ids[None]).logits[0] / 0.7).log_softmax(1)[row.actions - 1, ids[row.actions]]
            for m in (model, teacher)
        )
        loss -= ((advantages + 50 * taught.exp().detach()) * own).sum() / sum(sizes)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["policy/grad_norm"] == pytest.approx(
        float(norm), rel=1e-4
    )


@pytest.mark.slow
def test_a_model_family_of_ones_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    experts = {"model_type": "mixtral", "num_local_experts": 4, "tie_word_embeddings": False}
    model = save_model(tmp_path / "model", **experts)
    job = write_job(tmp_path, model, trainer={"expert_parallel": 2})
    assert main(["check", "--config-path", str(job)]) == 1
    assert "holds a mixtral model" in capsys.readouterr().err

    assert main(["check", "--config-path", str(job), f"model.families={FAMILY}"]) == 0
    assert run(job, f"model.families={FAMILY}").stderr == ""

    rows = assert_it_trained_what_was_sampled(tmp_path / "run")
    assert all(row["tokens/sharing"] > 1 for row in rows)
    before, after = (load_file(f / "model.safetensors") for f in (model, tmp_path / "run/export"))
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_a_new_key_needs_only_its_section_and_its_reader(tiny, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy/agentic_rl")
    key = "greeting: Annotated[Path | None, Names.FILE, Resume.FIXED, _IF_NO_LORA] = None"
    imports = "from pathlib import Path\nfrom agentic_rl.core.section import Names\n"
    for file, old, new in (
        ("trainers/config.py", "TRAINERS = ", f"{imports}TRAINERS = "),
        ("trainers/config.py", "    lr: ", f"    {key}\n    lr: "),
        (
            "trainers/backend.py",
            "    models: dict",
            "    print(settings.config.greeting)\n    models: dict",
        ),
    ):
        (copy / file).write_text((copy / file).read_text().replace(old, new))
    job = write_job(tmp_path, tiny(), trainer={"greeting": "agent.py"}, run={"steps": 1})
    script = f"""
import pytest
from tests.support.without_ray import run_without_ray
from agentic_rl.cli.main import main
run_without_ray(pytest.MonkeyPatch())
for more in ([], ["trainer.greeting={job}", "run.steps=2"]):
    main(["--config-path", "{job}", *more])
"""
    (copy.parent / "tests").symlink_to(REPOSITORY / "tests")
    said = subprocess.run(
        [sys.executable, "-c", script], cwd=copy.parent, capture_output=True, text=True
    )
    assert f"\n{tmp_path / 'agent.py'}\n" in said.stdout
    assert "trainer.greeting has no effect, as there is no trainer.lora_rank" in said.stderr
    assert f"trainer.greeting is {job}, but the run in" in said.stderr


@cache
def words_of(file):
    """Identifiers and strings, without comments and docstrings."""
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", ast.unparse(tree)).lower().replace("_", " ")


DEVICES = ["devices/", "trainers/dry_run/stand_ins.py"]
EMBODIED = ["embodied/", "app/embodied/"]  # which has methods of its own by these names
NAMES = {
    "grpo|rloo|dapo": ["methods/grpo.py", "methods/training_free/", "compat/", *EMBODIED],
    "ppo|gspo|cispo": [  # which are also the names of losses
        *("methods/ppo.py", "methods/grpo.py", "compat/", *EMBODIED),
        *("methods/config.py", "methods/base.py", "algorithms/losses.py"),
    ],
    "reinforce": ["methods/reinforce.py", "compat/verl/"],
    "sft": ["methods/sft/"],
    "opd|opsd": ["methods/distillation.py"],
    "tempo": ["methods/tempo/", "__init__.py"],  # which exports `play_segment`
    "training free": ["methods/training_free/"],
    "vllm": [
        *("samplers/vllm/", "samplers/config.py", *DEVICES),
        "gateway/openai_completions.py",  # a request field of its clients
    ],
    "embedded(?! =|,)": ["samplers/embedded/", "samplers/config.py"],  # not an embedding's result
    "megatron": [
        *("trainers/megatron/", "trainers/config.py", *DEVICES),
        *("compat/mindspeed/", "cli/"),  # the checkpoint format
        "compat/verl/",  # a strategy of verl's
        "app/doctor/command.py",  # the tested version of a dependency
    ],
    "trainers.hf|hf trainer": ["trainers/hf/", "trainers/config.py"],
}


@pytest.mark.parametrize("name", NAMES)
def test_a_method_or_back_end_is_named_only_by_its_own_files_and_its_registry(name):
    files = (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
    others = [f for f in files if not str(f).startswith((*NAMES[name], "methods/registry.py"))]
    assert [f for f in others if re.search(rf"\b({name})\b", words_of(PACKAGE / f))] == []


def test_no_modules_import_each_other():
    graph = grimp.build_graph("agentic_rl", cache_dir=None)
    imports = ((m, i) for m in graph.modules for i in graph.find_modules_directly_imported_by(m))
    cycles = networkx.strongly_connected_components(networkx.DiGraph(imports))
    assert [cycle for cycle in cycles if len(cycle) > 1] == []


FAULTY = """
from dataclasses import dataclass
from agentic_rl import GradientMethod, ModelSpec
@dataclass
class Faulty(GradientMethod):
    async def estimate(self, experience, roles):
        return experience.on_tokens(experience.rewards), {}
"""
ADDING = "async def add_columns(self, experience, roles): return "
ASKING = "@classmethod\n    def models(cls, config): return "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("config: str = ''", "Faulty has a field config"),
        (ASKING + "{'other': ModelSpec()}", "must add to those of super()"),
        (ADDING + "{'temperature': experience.batch.columns.turn}", "has a column temperature"),
        (ADDING + "{'own': experience.rewards}", "own must have a value for each action token"),
        (ADDING + "roles['critic']", "uses a critic model, for which its `models` does not ask"),
    ],
)
def test_a_mistake_in_ones_own_method_is_named(
    tiny, tmp_path, monkeypatch, capsys, member, message
):
    run_without_ray(monkeypatch)
    (tmp_path / "faulty.py").write_text(f"{FAULTY}    {member}\n")
    job = write_job(tmp_path, tiny(), algorithm={"name": "faulty.py:Faulty"})
    assert main(["--config-path", str(job)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_trains_cannot_be_swapped_on_a_resume(tiny, tmp_path, monkeypatch, capsys):
    run_without_ray(monkeypatch)
    spec = "ModelSpec(config.distillation.teacher_spec().path, trains=True)"
    (tmp_path / "own.py").write_text(
        f"{FAULTY}    {ASKING}super().models(config) | {{'other': {spec}}}\n"
    )
    words = ["--config-path", str(write_job(tmp_path, tiny(), algorithm={"name": "own.py:Faulty"}))]
    assert main([*words, f"distillation.teachers.a={tiny('qwen2')}", "run.steps=1"]) == 0
    assert main([*words, f"distillation.teachers.a={tiny('qwen3')}"]) == 1
    assert "does not have the weights of the run" in capsys.readouterr().err
