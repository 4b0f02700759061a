#!/usr/bin/env python3
"""Checks what our NPU code uses against the vendor's own sources. It needs no NPU.

It downloads the expected torch_npu and vllm-ascend wheels, and reads them without importing them.
"""

import argparse
import ast
import functools
import importlib.util
import inspect
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import griffe
import torch

import agentic_rl.devices
from agentic_rl.devices.npu import mindspeed, vllm_ascend
from agentic_rl.devices.npu.device import Npu
from agentic_rl.devices.shared_buffer import _DEVICE_INDEX

Finding = tuple[str, str | None]  # what was checked, and what is wrong with it

# Code for any accelerator reaches `torch_npu.npu` in these ways.
DEVICE_MODULE = re.compile(r"^(self\.api|torch\.get_device_module\([\w.]+\))")
OPERATORS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
MANUAL = "torch_npu/_op_plugin_docs.py"
READ_BY_CANN_ALONE = {"HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"}
# Behaviour that we rely on, the file that has it, and a pattern that shows it.
FACTS = [
    ("the back end's name", "torch_npu/_init/registry/distributed.py", r'"hccl",'),
    ("HCCL's group_id", "torch_npu/_init/registry/distributed.py", r"options\.group_id ="),
    ("total_memory", "torch_npu/npu/__init__.py", r"\.total_memory"),
    (
        "pinned memory",
        "torch_npu/include/torch_npu/csrc/core/npu/NPUHooksInterface.h",
        r"getPinnedMemoryAllocator",
    ),
    ("the IPC patch", "torch_npu/multiprocessing/reductions.py", r"reductions\.reduce_tensor ="),
    (
        "the device's place in an IPC handle",
        "torch_npu/multiprocessing/reductions.py",
        rf"def rebuild_npu_tensor\((\s*\w+,){{{_DEVICE_INDEX}}}\s*storage_device",
    ),
    ("attention's statistics in token order", MANUAL, r"softmax_layout: .*传入TND时.*为TND排布"),
    ("attention's maximum and sum", MANUAL, r"第2个输出为Tensor, Softmax计算的Max.*\n第3个.*的Sum"),
    ("attention without a mask", MANUAL, r"atten_mask输入为None时.*固定为全计算"),
    ("attention's causal mask", MANUAL, r"sparse_mode为3时.*rightDownCausal.*2048\*2048"),
    ("attention's most sequences", MANUAL, r"varlen场景下长度最大支持1K"),
    ("attention's most tokens", MANUAL, r"T\(B\*S\)取值范围1~1M"),
    (
        "attention's 8 copies of a statistic",
        "torch_npu/distributed/tensor/experimental/_context_parallel/_npu_attention.py",
        r"softmax_max/sum \[B,N,S,8\]",
    ),
    (
        "a grouped product over its summed side",
        "torch_npu/op_plugin/meta/_meta_registrations.py",
        r"group_type only supports -1, 0 and 2",
    ),
    ("a grouped product's counts", MANUAL, r"group_list_type.*\n.*\n.*\n.*1代表.*每组大小"),
    ("a grouped product's single result", MANUAL, r"split_item为2或3时, 返回的张量数量为1"),
    ("the rotation's halves", MANUAL, r"npu_rotary_mul\(.*rotary_mode='half'"),
    ("the rotation's tables", MANUAL, r"input为BSND: 1S1D"),
    ("the rotation's limits", MANUAL, r"D < 896.且为2的倍数; B, N < 1000"),
    ("CANN's and the driver's version", "torch_npu/npu/utils.py", r"CANN.*DRIVER"),
    ("the graph mode", "vllm_ascend/platform.py", r"CUDAGraphMode\.FULL_DECODE_ONLY"),
    ("the worker's model", "vllm_ascend/worker/worker.py", r"def get_model\(self\)"),
    ("waking by tags", "vllm_ascend/worker/worker.py", r"def wake_up\(self, tags\b"),
    ("the tags' names", "vllm_ascend/worker/worker.py", r'(?s)tag="weights".*tag="kv_cache"'),
    ("latent attention's copies", "vllm_ascend/attention/mla_v1.py", r"self\.W_UV\.copy_"),
    ("their refresh", "vllm_ascend/ops/mla.py", r"impl\.process_weights_after_loading"),
    ("the sampler's filters", "vllm_ascend/sample/sampler.py", r"self\.apply_top_k_top_p ="),
    ("the runner's pinning", "vllm_ascend/worker/model_runner_v1.py", r"self\.pin_memory\b"),
    ("the ids so far", "vllm_ascend/worker/model_runner_v1.py", r"output_token_ids\.extend"),
    (
        "a group's own buffer",
        "vllm_ascend/utils.py",
        r'(?s)options\.hccl_config =.*"hccl_buffer_size"',
    ),
    (
        "the rounded expert bias",
        "vllm_ascend/ops/fused_moe/fused_moe_0_23_0.py",
        r"bias\.data\.to\(",
    ),
    (
        "recording routes",
        "vllm_ascend/ops/fused_moe/fused_moe.py",
        r"capturer\.capture\(layer_id=[\w.]+, topk_ids=",
    ),
    (
        "the experts' exchange",
        "vllm_ascend/ascend_forward_context.py",
        r"(?s)ALLGATHER = .*ALLTOALL = .*forward_context\.moe_comm_type =",
    ),
    (
        "an engine's tokens",
        "vllm_ascend/ascend_forward_context.py",
        r"forward_context\.num_tokens =",
    ),
    (
        "the routers' split",
        "vllm_ascend/ops/fused_moe/prepare_finalize.py",
        r"torch\.tensor_split\(router_logits, self\.tp_size",
    ),
    (
        "the routers' padding",
        "vllm_ascend/ops/fused_moe/prepare_finalize.py",
        r"pad_size = max_tokens_across_dp - self\.num_tokens",
    ),
    ("HCCL's buffer", "vllm_ascend/utils.py", r"HCCL_BUFFSIZE"),
    ("CPU binding", "vllm_ascend/ascend_config.py", r'get\("enable_cpu_binding"'),
    ("raw log-probs", "vllm_ascend/sample/sampler.py", r'MODE = "raw_logprobs"'),
    (
        "the sampler's keywords",
        "vllm_ascend/worker/model_runner_v1.py",
        r"self\.sampler\(\s*logits=\w+,\s*sampling_metadata=",
    ),
    *(
        (name, "vllm_ascend/ops/fused_moe/fused_moe.py", rf"{name}\.data\)\.transpose\(1, 2\)")
        for name in vllm_ascend._EXPERT_WEIGHTS
    ),
]
# A step after loading may derive weights that a sync leaves stale. These are vllm-ascend's, but
# for those of quantized models and of the 310P, each with the reason why it does no harm.
AFTER_LOADING = {
    "attention/attention_v1.py": "it copies nothing by default",
    "attention/mla_v1.py": "every sync repeats it",
    "attention/sfa_v1.py": "only sparse attention has it, whose sync then fails",
    "attention/dsa_v1.py": "only DeepSeek-V4 has it",
    "attention/context_parallel/dsa_cp.py": "only DeepSeek-V4 has it",
    "models/layer/attention/layer.py": "only DeepSeek-V4 has it",
    "ops/fused_moe/fused_moe.py": "loaders write through its transposes",
    "ops/linear.py": "it copies only DeepSeek-V4's router",
}


@dataclass(frozen=True)
class Vendor:
    wheels: Path  # unpacked
    mindspeed: Path | None

    @functools.cached_property
    def torch_npu(self) -> griffe.Module:
        loader = griffe.GriffeLoader(search_paths=[self.wheels], allow_inspection=False)
        package = loader.load("torch_npu", try_relative_path=False)
        loader.resolve_aliases(implicit=True, external=False)
        return package

    @functools.cached_property
    def text(self) -> bytes:
        """All of it. Compiled code keeps the names of the variables that it reads."""
        vllm = importlib.util.find_spec("vllm").submodule_search_locations[0]
        roots = filter(None, (self.wheels, self.mindspeed, Path(vllm)))
        patterns = ("*.py", "*.md", "libtorch_npu.so")
        return b"".join(f.read_bytes() for r in roots for p in patterns for f in r.rglob(p))

    def signature(self, name: str) -> inspect.Signature | None:
        """None for what is not a function. Raises KeyError for what does not exist."""
        member = name.removeprefix("torch_npu.")
        if schema := re.search(rf"func: ({member}\(.*)", (self.wheels / OPERATORS).read_text()):
            arguments = torch._C.parse_schema(schema[1]).arguments
            return _signature((a.name, a.kwarg_only, a.has_default_value()) for a in arguments)
        if member.startswith("_C."):
            return self._as_the_vendor_calls(name)
        found = self.torch_npu[member]
        if not found.is_function:
            return None
        only = griffe.ParameterKind.keyword_only
        return _signature((p.name, p.kind is only, not p.required) for p in found.parameters)

    def _as_the_vendor_calls(self, name: str) -> inspect.Signature:
        """A compiled class has no signature to read."""
        source = (self.wheels / "torch_npu/_init/registry/distributed.py").read_text()
        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
        counts = {ast.unparse(call.func): len(call.args) for call in calls}
        return _signature((f"argument_{n}", False, False) for n in range(counts[name]))


def _signature(parameters: Iterator[tuple[str, bool, bool]]) -> inspect.Signature:
    """Each is a name, whether it must be a keyword, and whether it has a default."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    defaults = (inspect.Parameter.empty, None)
    return inspect.Signature(
        [inspect.Parameter(n, kinds[k], default=defaults[d]) for n, k, d in parameters]
    )


def uses(file: Path) -> Iterator[tuple[str, ast.expr, ast.Call | None]]:
    """Each longest dotted name that leads into torch_npu, and its call if it is called."""
    tree = ast.parse(file.read_text())
    nodes = list(ast.walk(tree))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name) and node not in inner:
            first, dot, rest = DEVICE_MODULE.sub("torch_npu.npu", ast.unparse(node)).partition(".")
            name = imported.get(first, first) + dot + rest
            if re.fullmatch(r"torch_npu(\.\w+)+", name):
                yield name, node, calls.get(node)


def check_calls(vendor: Vendor, devices: Path) -> Iterator[Finding]:
    for file in sorted(devices.rglob("*.py")):
        for name, node, call in uses(file):
            place = f"{file.relative_to(devices)}:{node.lineno} {name}"
            try:
                signature = vendor.signature(name)
                if call and signature:
                    signature.bind(*call.args, **{word.arg: word for word in call.keywords})
            except KeyError:
                yield place, "there is no such name"
            except TypeError as error:
                yield place, str(error)
            else:
                yield place, None


def check_facts(vendor: Vendor) -> Iterator[Finding]:
    for fact, file, pattern in FACTS:
        holds = re.search(pattern, (vendor.wheels / file).read_text())
        yield fact, None if holds else f"{file} has changed"


def check_steps_after_loading(vendor: Vendor) -> Iterator[Finding]:
    root = vendor.wheels / "vllm_ascend"
    sources = {str(file.relative_to(root)): file.read_text() for file in sorted(root.rglob("*.py"))}
    for name, source in sources.items():
        is_used = not name.startswith(("quantization/", "_310p/"))
        if is_used and "def process_weights_after_loading" in source:
            reason = AFTER_LOADING.get(name)
            problem = None if reason else "a sync may leave what it derives stale"
            yield f"the step after loading in {name} ({reason or 'new'})", problem
    askers = [name for name, source in sources.items() if "precast_fp32_weight = " in source]
    yield "copies in float32", None if askers == ["models/deepseek_v4.py"] else f"{askers} ask"


def check_variables(vendor: Vendor) -> Iterator[Finding]:
    both = Npu().environment(["0"], trains=True) | Npu().environment(["0"], trains=False)
    names = {*both.required, *both.defaults, *Npu.expert_parallel_defaults}
    for name in sorted(names - READ_BY_CANN_ALONE):
        if vendor.mindspeed or not name.startswith(("MIND_SPEED", "HCCL", "CUDA")):
            is_known = re.search(rf"{name}\b".encode(), vendor.text)
            yield name, None if is_known else "no source names this variable"


def check_mindspeed(checkout: Path) -> Iterator[Finding]:
    flag, value = mindspeed._ARGUMENTS
    basics = "mindspeed/features_manager/megatron_basic/requirements_basic.py"
    [expected] = (package.expected for package in Npu.packages if package.name == "mindspeed")
    for fact, file, pattern in [
        ("MindSpeed's version", "setup.py", f"__version__ = '{expected}'"),
        ("patching on import", "mindspeed/megatron_adaptor.py", r"(?m)^patch_features\(\)"),
        ("its redirection of CUDA", "mindspeed/megatron_adaptor.py", r"import transfer_to_npu"),
        (
            "its own weight gradients of experts, which ours follow",
            "mindspeed/core/transformer/moe/grouped_matmul_util.py",
            r"npu_grouped_matmul\(\[x\.t\(\)\], \[grad\].*\s+split_item=3, group_type=2",
        ),
        ("its reading of the command line", "mindspeed/args_utils.py", r"parse_known_args\(\)"),
        (f"{flag} {value}", basics, rf"'{flag}', type=int, choices=\[[^]]*{value}"),
    ]:
        holds = (checkout / file).is_file() and re.search(pattern, (checkout / file).read_text())
        yield fact, None if holds else f"{checkout / file} is absent or has changed"


def download(folder: Path) -> None:
    wanted = (p for p in Npu.packages + Npu.vllm_packages if p.name in ("torch_npu", "vllm-ascend"))
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "-d", folder, *(f"{p.name}=={p.expected}" for p in wanted)], check=True)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindspeed", type=Path, help="a checkout of its branch core_r0.16.0")
    ours = Path(agentic_rl.devices.__file__).parent
    parser.add_argument("--devices", type=Path, default=ours, help="whose calls are checked")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        download(Path(folder))
        vendor = Vendor(Path(folder), flags.mindspeed)
        findings = [*check_calls(vendor, flags.devices), *check_facts(vendor)]
        findings += [*check_steps_after_loading(vendor), *check_variables(vendor)]
    findings += check_mindspeed(flags.mindspeed) if flags.mindspeed else ()
    for what, problem in findings:
        print(f"FAILED  {what}: {problem}" if problem else f"ok      {what}")
    failures = sum(bool(problem) for _, problem in findings)
    print(f"{len(findings)} checked, {failures} failed")
    print(f"Not checked, as CANN is closed: {', '.join(sorted(READ_BY_CANN_ALONE))}")
    if not flags.mindspeed:
        print("Not checked without --mindspeed: MindSpeed, and the variables that only it names")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
