import os
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from agentic_rl.app.convert import export_mcore
from agentic_rl.cli.main import main
from agentic_rl.compat.mindspeed.checkpoint import McoreCheckpoint, read_rank_file
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.weights.hf_folder import WeightFiles
from tests.support import reference
from tests.support.folders import edit_weights
from tests.support.local import make_trainer
from tests.support.ranks import on_ranks
from tests.support.tiny import save_model

TP, PP, EP = (f"--target-{kind}-parallel-size" for kind in ("tensor", "pipeline", "expert"))
VIRTUAL = "--num-layers-per-virtual-pipeline-stage"
TO_HF = "--save-model-type hf"


def convert(source, target, flags="", status=0):
    arguments = ["convert", "--load-dir", str(source), "--save-dir", str(target), *flags.split()]
    assert main(arguments) == status
    return target


def shards(checkpoint):
    files = sorted(checkpoint.glob("iter_0000001/*/model_optim_rng.pt"))
    assert files
    return {file.parent.name: read_rank_file(file)["model"] for file in files}


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Four layers, and a vocabulary that two ranks must pad."""
    sizes = {"num_hidden_layers": 4, "vocab_size": 331}
    families = ("llama", "qwen2", "qwen3", "qwen3-moe", "glm4-moe", "deepseek-v3")
    return {name: save_model(tmp_path_factory.mktemp(name), name, **sizes) for name in families}


@pytest.mark.parametrize("ranks", [1, 2])
def test_mindspeeds_own_files_are_read_and_written_exactly(mindspeed_files, tmp_path, ranks):
    upstream = mindspeed_files / "checkpoint"
    original, theirs = upstream / "hf", upstream / f"mcore-tp{ranks}"
    back = convert(theirs, tmp_path / "back", f"{TO_HF} --hf-cfg-dir {original}")
    assert_same(WeightFiles(back), WeightFiles(original))

    their_flags = "--model-type GPT --use-mcore-models --load-model-type hf --save-model-type mg "
    their_flags += "--model-type-hf llama2 --tokenizer-model tokenizer.json --params-dtype bf16"
    ours = convert(original, tmp_path / "ours", f"{their_flags} {TP} {ranks}")
    resharded = convert(upstream / f"mcore-tp{3 - ranks}", tmp_path / "resharded", f"{TP} {ranks}")
    assert_same(shards(ours), shards(theirs))
    assert_same(shards(resharded), shards(theirs))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", f"{TP} 2 {PP} 2 --make-vocab-size-divisible-by 64"),
        ("llama", f"{PP} 2 {VIRTUAL} 1"),
        ("qwen2", f"{TP} 2 {PP} 2 --num-layer-list 3,1"),
        ("qwen2", f"{TP} 4"),
        ("qwen3", f"{PP} 3 --noop-layers 0,4"),
        ("qwen3-moe", f"{TP} 2 {EP} 2"),
        ("qwen3-moe", f"{TP} 2 {PP} 2 {EP} 2 --moe-grouped-gemm"),
        ("qwen3-moe", f"{TP} 2 {EP} 2 --moe-grouped-gemm --moe-tp-extend-ep"),
        ("glm4-moe", f"{TP} 4 {EP} 2 --moe-grouped-gemm"),
        ("deepseek-v3", f"{TP} 2 {PP} 2 {EP} 2 --num-layer-list 1,3"),
    ],
)
def test_a_model_comes_back_whole_through_two_layouts(deep, tmp_path, family, flags):
    first = convert(deep[family], tmp_path / "first", flags)
    second = convert(first, tmp_path / "second", f"{PP} 4")
    back = convert(second, tmp_path / "back", TO_HF)
    assert_same(reference.load(back).state_dict(), reference.load(deep[family]).state_dict())
    assert AutoTokenizer.from_pretrained(back).chat_template


def test_an_mtp_layer_and_the_float32_expert_bias_come_back(deep, tmp_path, refused):
    source = shutil.copytree(deep["deepseek-v3"], tmp_path / "source")
    edit_weights(source, {"model.layers.4.eh_proj.weight": torch.randn(32, 64).bfloat16()})
    there = convert(source, tmp_path / "there", f"{EP} 2 --params-dtype bf16")
    expected = {n: t if "correction" in n else t.bfloat16() for n, t in WeightFiles(source).items()}
    assert_same(WeightFiles(convert(there, tmp_path / "back", TO_HF)), expected)
    shutil.rmtree(there / "hf_config")
    assert "--hf-cfg-dir must name" in refused(there)


def test_a_run_exports_the_uneven_stages_that_it_trained_with(deep, tmp_path):
    shutil.copytree(deep["qwen2"], tmp_path / "export")
    export_mcore(tmp_path, 7, None, Parallelism(tensor=4, pipeline=3))
    assert McoreCheckpoint(tmp_path).layout.layers_per_stage == (1, 2, 1)
    assert_same(McoreCheckpoint(tmp_path), WeightFiles(deep["qwen2"]))


def test_grouped_experts_are_what_megatrons_grouped_layer_multiplies_by(deep, tmp_path):
    flags = f"{TP} 2 {EP} 2 --moe-grouped-gemm"
    files = shards(convert(deep["qwen3-moe"], tmp_path, flags))
    x, total = torch.randn(5, 32), 0
    for rank in ("mp_rank_00_001", "mp_rank_01_001"):  # expert 3 is their second
        first, second = (files[rank][f"decoder.layers.1.mlp.experts.weight{n}"] for n in (1, 2))
        gate, up = (x @ first.view(2, 32, -1)[1]).chunk(2, dim=1)
        total += (torch.nn.functional.silu(gate) * up) @ second.view(2, -1, 32)[1]
    experts = reference.load(deep["qwen3-moe"]).model.layers[1].mlp.experts
    torch.testing.assert_close(total, experts(x, torch.full((5, 1), 3), torch.ones(5, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallelism", "flags"),
    [
        ("llama", Parallelism(2, 2, virtual_pipeline=2), f"{TP} 2 {PP} 2 {VIRTUAL} 1"),
        ("glm4-moe", Parallelism(1, 2, data=2, expert=2), f"{PP} 2 {EP} 2"),
    ],
)
def test_each_file_is_the_state_of_the_rank_that_megatron_gives_it(
    deep, tmp_path, family, parallelism, flags
):
    folder, checkpoint = deep[family], convert(deep[family], tmp_path, flags)

    def compare():
        from megatron.core import parallel_state as ranks

        chunks = make_trainer(folder, parallelism=parallelism)._chunks
        name = f"mp_rank_{ranks.get_tensor_model_parallel_rank():02d}"
        name += f"_{ranks.get_pipeline_model_parallel_rank():03d}"
        name += f"_{ranks.get_expert_model_parallel_rank():03d}" if parallelism.expert > 1 else ""
        file = read_rank_file(checkpoint / "iter_0000001" / name / "model_optim_rng.pt")
        for run, chunk in enumerate(chunks):
            assert_same(file[f"model{run}" if len(chunks) > 1 else "model"], chunk.state_dict())
        return len(chunks)

    assert on_ranks(parallelism, compare) == parallelism.virtual_pipeline


def test_given_the_original_as_its_target_it_writes_beside_it(tiny, tmp_path):
    original = shutil.copytree(tiny(), tmp_path / "original")
    convert(convert(tiny(seed=1), tmp_path / "mcore", "--params-dtype bf16"), original, TO_HF)
    assert_same(WeightFiles(original), WeightFiles(tiny()))
    rounded = {name: tensor.bfloat16() for name, tensor in WeightFiles(tiny(seed=1)).items()}
    assert_same(WeightFiles(original / "mg2hf"), rounded)
    assert '"dtype": "bfloat16"' in (original / "mg2hf/config.json").read_text()


@pytest.fixture
def refused(tmp_path, capsys):
    def refused(source, flags=""):
        assert not convert(source, tmp_path / "out", flags, status=1).exists()
        return capsys.readouterr().err

    return refused


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return convert(tiny("qwen2"), tmp_path / "mcore", f"{TP} 2")


def second_file(checkpoint):
    return checkpoint / "iter_0000001/mp_rank_01/model_optim_rng.pt"


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_truncated_file_is_named(checkpoint, refused, kept):
    file = second_file(checkpoint)
    file.write_bytes(file.read_bytes()[:kept])
    assert f"{file} is cut short" in refused(checkpoint)


def test_a_missing_or_foreign_file_is_named(tiny, tmp_path, checkpoint, refused):
    file = second_file(checkpoint)
    file.unlink()
    assert f"{file} is missing" in refused(checkpoint)
    for seed, ranks, cause in [(1, 2, "and"), (0, 1, "has a [330, 32] embedding")]:
        other = convert(tiny("qwen2", seed), tmp_path / str(seed), f"{TP} {ranks}")
        shutil.copyfile(max(other.rglob("*.pt")), file)
        assert f"{file} {cause}" in refused(checkpoint)


def test_another_models_config_is_refused(tiny, deep, checkpoint, refused):
    assert "num_layers is 2" in refused(checkpoint, f"{TO_HF} --hf-cfg-dir {deep['qwen2']}")
    assert "linear_qkv.bias, for which" in refused(checkpoint, f"--hf-cfg-dir {tiny('llama3')}")
    shutil.rmtree(checkpoint / "hf_config")
    assert "--hf-cfg-dir must name" in refused(checkpoint, TO_HF)


def test_a_folder_whose_weights_are_not_its_configs_is_refused(tiny, tmp_path, refused):
    folder = save_model(tmp_path / "model", intermediate_size=40)
    shutil.copyfile(tiny() / "config.json", folder / "config.json")
    assert "has shape [40, 32], but config.json implies [48, 32]" in refused(folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TP} 3", "does not divide the 2 key-value heads"),
        (f"{TP} 8", "does not divide the 4 attention heads"),
        (f"{PP} 3", "does not divide the 2 layers"),
        (f"{EP} 2", "does not divide the 1 expert"),
        (f"{PP} 2 --num-layer-list 1,2", "2 numbers that add up to 2"),
        ("--noop-layers 7", "below 3"),
        ("--load-model-type mg", "has no latest_checkpointed_iteration.txt"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tiny, refused, flags, message):
    assert message in refused(tiny(), flags)


def test_an_overflow_midway_leaves_no_output(tiny, tmp_path, refused):
    model = reference.load(tiny("qwen2"))
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "large")
    message = refused(tmp_path / "large", f"{PP} 2 --params-dtype fp16")
    assert "lm_head.weight has values that are not finite in torch.float16" in message


def test_a_folder_in_use_is_left_alone(tiny, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    convert(tiny(), tmp_path, status=1)
    assert "is not an empty folder" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("function", "status"), [(shutil.rmtree, 0), (os.rmdir, 1)])
def test_pickled_code_never_runs(checkpoint, tmp_path, function, status):
    (bait := tmp_path / "bait").mkdir()

    class Call:
        def __reduce__(self):
            return function, (str(bait),)

    file = second_file(checkpoint)
    torch.save(
        read_rank_file(file) | {"rng_state": defaultdict(list, a=Call(), b=np.ones(2))},
        tmp_path / "new.pt",
    )
    (tmp_path / "new.pt").replace(file)
    convert(checkpoint, tmp_path / "out", status=status)
    assert bait.exists()
