"""Every command in the manual that its test does not run, and why. Each is still checked.

One of ours goes through the real argument parser and config loader. A script or an extra must
exist, and `ray start` goes through Ray's parser. For the rest, only the shell's syntax is checked.
"""

NOT_RUN = {
    "it installs packages, or runs these very tests": [
        "source .venv/bin/activate",
        "script/install.sh vllm",
        "script/install.sh sglang",
        "script/test.sh -n 2 -m 'not slow'",
        "script/test.sh tests/batching",
        ".ci/run",
    ],
    "it needs Ascend's software or an NPU": [
        "source /usr/local/Ascend/ascend-toolkit/set_env.sh",
        "source /usr/local/Ascend/nnal/atb/set_env.sh",
        "git clone --branch core_r0.16.0 https://github.com/Ascend/MindSpeed.git ../MindSpeed",
        "pip install '.[ascend]'",
        "pip install -e ../MindSpeed",
        "agentic_rl --config-path configs/ascend/qwen2.5-7b.yaml",
    ],
    "it needs several nodes": [
        "ray start --head",
        "ray start --address FIRST_NODE:6379",
        "agentic_rl --config-path params.yaml cluster.address=auto",
    ],
    "it takes a minute or more, and the tests of its part run the like": [
        "agentic_rl doctor --self-test",
        "agentic_rl serve --config-path params.yaml",
        "script/run.sh --config-path configs/quickstart.yaml rollout.backend=vllm",
        "script/run.sh --config-path configs/quickstart.yaml rollout.backend=sglang",
    ],
    "it edits the checkout; tests/config/test_schema.py calls its code": [
        "script/generate_configuration.py",
    ],
}
COMMANDS = {command for commands in NOT_RUN.values() for command in commands}
