import json
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from agentic_rl.app.setup import with_sampler_chosen
from agentic_rl.errors import UserError
from agentic_rl.samplers.sglang.backend import Sglang
from agentic_rl.samplers.sglang.interpreter import find_python
from tests.support.jobs import load_config, write_job
from tests.support.local import CPU

OPTIONS = "rollout.engine_options"


@pytest.fixture
def choose(tiny, tmp_path):
    def choose(*overrides):
        config = load_config(write_job(tmp_path, tiny()), ["rollout.backend=sglang", *overrides])
        return with_sampler_chosen(config, CPU)

    return choose


def program(file, script):
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
    return file


def python_with(file, **versions):
    return program(file, f"echo '{json.dumps(versions)}'")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{OPTIONS}.quantization=fp8", "quantization is refused: quantized weights"),
        (f"{OPTIONS}.speculative_algorithm=NGRAM", "refused: speculative decoding"),
        (f"{OPTIONS}.host=0.0.0.0", "host is refused: .* no address"),
        (f"{OPTIONS}.mem_fraction_static=0.5", "refused: rollout.memory_fraction sets it"),
        (f"{OPTIONS}.max_num_seqs=4", "max_num_seqs is not among SGLang 0.5.23's options"),
        (f"{OPTIONS}.max_running_request=4", r"did you mean max_running_requests\?"),
        (f"{OPTIONS}.page_size=true", "page_size should be a whole number"),
        ("rollout.expert_parallel=2", "expert_parallel.* needs rollout.backend: vllm"),
        ("model.vision=true", "model.vision.* needs rollout.backend: embedded or vllm"),
        ("rollout.python=/absent/python", "no interpreter at /absent/python; set rollout.python"),
        (f"rollout.python={sys.executable}", "sglang==0.5.23 is needed, and .* has none"),
    ],
)
def test_a_config_is_refused_with_the_reason(choose, override, message):
    with pytest.raises(UserError, match=message):
        choose(override)


def test_an_interpreter_that_would_not_do_is_refused(choose, tmp_path):
    cases = {
        python_with(tmp_path / "a", sglang="0.5.10", llguidance="1.7.6"): "has 0.5.10",
        python_with(tmp_path / "b", sglang="0.5.23", llguidance="1.9.0"): r"llguidance==1.7.\*",
        program(tmp_path / "c", "echo no libpython >&2; exit 1"): r"as Python \(no libpython\)",
    }
    for python, message in cases.items():
        with pytest.raises(UserError, match=message):
            choose(f"rollout.python={python}")


def test_the_link_to_an_interpreter_is_not_followed(choose, tmp_path):
    real = python_with(tmp_path / "real", sglang="0.5.23", llguidance="1.7.6")
    (link := tmp_path / "python").symlink_to(real)
    assert choose(f"rollout.python={link}").rollout.python == link


def test_the_default_interpreter_is_beside_our_own_or_else_our_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    assert find_python(None) == tmp_path / ".venv-sglang/bin/python"
    monkeypatch.setattr("agentic_rl.samplers.sglang.interpreter.installed_version", str)
    assert find_python(None) == Path(sys.executable)


def test_a_model_that_was_never_compared_is_refused_on_a_cpu():
    with pytest.raises(UserError, match="SGLang cannot run this gemma2 model"):
        Sglang.check_model(AutoConfig.for_model("gemma2"), CPU)
