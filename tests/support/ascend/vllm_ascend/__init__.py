"""A double of vllm-ascend: our CPU platform, with the traps of the real one."""


def register():
    return "vllm_ascend.platform.NPUPlatform"
