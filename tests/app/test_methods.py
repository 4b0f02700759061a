"""Every shipped method's config, on tiny models."""

import pytest
import torch
from safetensors.torch import load_file

from agentic_rl.cli.main import main
from agentic_rl.core.advantages import Advantages
from tests.support.jobs import AGENT, REPOSITORY, load_config, read_lines, run, write_job
from tests.support.tiny import make_tokenizer, save_model
from tests.support.without_ray import run_without_ray

CONFIGS = REPOSITORY / "configs/methods"
METHODS = sorted({file.stem for file in CONFIGS.glob("*.yaml")} - {"base"})
# A random model earns nothing from the real graders, so these give it something to learn.
SEEING = AGENT.replace(
    'task["question"]', '[{"type": "image", "image": Image.new("L", (9, 9), task["radius"])}]'
)
AGENTS = {
    "vision": "from PIL import Image\n" + SEEING,
    "tempo": """
from agentic_rl import Game, play_segment
class Letters:
    def reset(self, seed): return "go", {}
    def step(self, text): return "more", sum(map(str.isalpha, text)) / 20, False, False, {}
async def solve(task, chat):
    return await play_segment(task, chat, Game(Letters()), max_turns=5)
""",
}


def tiny_overrides(method, tiny, folder):
    (agent := folder / "agent.py").write_text(AGENTS.get(method, AGENT))
    words = (
        f"model.path={tiny('vision' if method == 'vision' else 'llama')} agent.path={agent}:solve"
    )
    words += " data.max_eval_tasks=1 rollout.tasks_per_step=2 rollout.group_size=3 trainer.lr=1e-2"
    words += " rollout.max_new_tokens=4 cluster.device=cpu tempo.critic_tokens=2"
    teachers = {"calculator": tiny("qwen3")} | ({"base": tiny()} if "_" in method else {})
    if method.endswith("opd"):
        words += "".join(f" distillation.teachers.{name}={path}" for name, path in teachers.items())
    return words.split()


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "adaptive kl", "recurrent ppo"])
def test_it_runs_and_resumes_exactly(method, tiny, tmp_path, monkeypatch):
    run_without_ray(monkeypatch)
    config, *more = {
        "adaptive kl": [
            "reinforce_pp",
            "algorithm.kl_coef=0.1",
            "algorithm.kl_target=1e-4",
            "algorithm.kl_horizon=6",
        ],
        "recurrent ppo": ["ppo", f"model.path={tiny('qwen3.5')}", "trainer.backend=hf"],
    }.get(method, [method])
    words = [
        "--config-path",
        str(CONFIGS / f"{config}.yaml"),
        *tiny_overrides(method, tiny, tmp_path),
        *more,
    ]
    assert main(["check", *words, f"run.dir={tmp_path / 'unbroken'}"]) == 0
    for name, steps in (("unbroken", 5), ("resumed", 3), ("resumed", 5)):
        assert main([*words, f"run.dir={tmp_path / name}", f"run.steps={steps}"]) == 0

    folders = [tmp_path / "unbroken", tmp_path / "resumed"]
    weights = [load_file(folder / "export/model.safetensors") for folder in folders]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
    rows, again = (read_lines(folder / "metrics.jsonl")[1:] for folder in folders)
    assert [row.get("reward/mean") for row in rows] == [row.get("reward/mean") for row in again]
    assert rows[-1]["policy/grad_norm"] > 0
    assert all(row.get("logprob_gap/max", 0) < 1e-4 and not row["episodes/failed"] for row in rows)
    recorded = [Advantages.load(file) for file in sorted(folders[1].glob("advantages/*"))]
    assert [a.length.sum() for a in recorded] == [r.get("tokens/trained", 0) for r in again]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_stages_of_several_methods_on_two_ranks_and_ray(backend, tiny, tmp_path, needs_vllm):
    own = REPOSITORY / "examples/own_method/method.py"
    stages = [
        {"steps": 1, "algorithm": {"name": "sft"}, "lr": 1e-3},
        {"steps": 1, "algorithm": {"name": "opd"}, "data": "test.jsonl"},
        {"steps": 1, "algorithm": {"name": "opsd", "loss": "jsd"}},
        {"steps": 1, "algorithm": {"name": f"{own}:BestOfGroup", "loss": f"{own}:dft"}},
        {"steps": 1, "algorithm": {"name": "dapo", "kl_coef": 0.1}},
    ]
    is_hf = backend == "hf"
    job = write_job(
        tmp_path,
        tiny("qwen3-moe"),
        curriculum={"stages": stages},
        sft={"prompt": "{question}", "completion": "{answer}"},
        distillation={"teachers": {"big": str(tiny("qwen2"))}, "hint": "It is {answer}."},
        trainer={"backend": backend, "offload": True} | ({"lora_rank": 2} if is_hf else {}),
        rollout={"backend": "vllm" if is_hf else "embedded"},
        cluster={"devices": 2},
        run={"steps": 6},
    )
    assert run(job).stderr == ""
    rows = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(row["stage"], row["policy/lr"]) for row in rows] == [
        (n, 0.01 if n else 0.001) for n in (0, 1, 2, 3, 4, 0)
    ]
    assert all(row["policy/grad_norm"] > 0 for row in rows)
    assert all(row["logprob_gap/max"] < 1e-4 for row in rows[1:5])
    assert (tmp_path / "run/export/adapter").exists() == is_hf


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("algorithm.name=opd", "opd needs distillation.teachers"),
        (
            "algorithm.name=opd distillation.teachers.t={other}",
            "teachers.t: it has another vocabulary",
        ),
        (
            "algorithm.name=opsd distillation.hint=See{{solution}}",
            "line 1: distillation.hint: the task has no solution",
        ),
        ("algorithm.name=sft", "line 1: it needs `messages`"),
        ("algorithm.name=rloo rollout.group_size=1", "at least 2"),
        ("algorithm.name=dappo", "did you mean dapo?"),
        (
            "algorithm.name={folder}/agent.py:solve",
            "must be a subclass of agentic_rl.GradientMethod",
        ),
        ("algorithm.loss={folder}/agent.py:sovle", "did you mean solve?"),
        ("curriculum.stages=[{{steps:_1,algorithm:_{{name:_opd}}}}]", "stages[0]: opd needs"),
        ("curriculum.stages=[{{step:_1}}]", "curriculum.stages.0.steps is required"),
        ("model.vision=true", "needs trainer.backend: hf"),
        ("model.path={recurrent}", "trainer.backend: hf can train it"),
        ("model.vision=true trainer.backend=hf", "takes no images"),
        ("algorithm.name=gspo rollout.backend=remote", "cannot be trained"),
    ],
)
def test_what_is_refused_before_launch(words, said, tiny, tmp_path, capsys):
    tokenizer, other = make_tokenizer(), save_model(tmp_path / "other")
    tokenizer.train_new_from_iterator(["quite other words"], 300).save_pretrained(other)
    words = words.format(other=other, folder=tmp_path, recurrent=tiny("qwen3.5"))
    overrides = [word.replace(":_", ": ") for word in words.split()]
    assert main(["--config-path", str(write_job(tmp_path, tiny())), *overrides]) == 1
    assert said in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_teachers_path_is_relative_to_the_file_that_names_it(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name / "model").mkdir(parents=True)
    job = write_job(tmp_path / "one", "model", distillation={"teachers": {"a": "model"}})
    more = tmp_path / "two/more.yaml"
    more.write_text(
        "defaults: [../one/params@_global_, _self_]\ndistillation: {teachers: {b: model}}"
    )
    assert load_config(job, []).distillation.teachers == {"a": str(tmp_path / "one/model")}
    assert load_config(more, []).distillation.teachers["b"] == str(tmp_path / "two/model")


def test_a_critic_warms_up_in_its_own_stage(tiny, tmp_path, monkeypatch):
    run_without_ray(monkeypatch)
    stages = [{"steps": 1}, {"steps": 2, "algorithm": {"name": "ppo"}}]
    job = write_job(tmp_path, tiny(), curriculum={"stages": stages}, critic={"warmup_steps": 1})
    assert main(["--config-path", str(job), "run.steps=3", "data.eval=null"]) == 0
    assert ["policy/lr" in row for row in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 0, 1]
