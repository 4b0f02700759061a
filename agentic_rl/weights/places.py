"""Which of a model's tensors transformers loads each stored tensor into, without loading any."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count, read_config
from agentic_rl.models.family import ModelFamily, Shapes
from agentic_rl.models.registry import can_branch, family_of
from agentic_rl.weights.hf_folder import WeightFiles

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Place(NamedTuple):
    targets: tuple[str, ...]  # none for a tensor that the model does not use, or that is fixed
    is_converted: bool = False  # stacked, split or transposed on the way


@dataclass(frozen=True)
class Places:
    shapes: Shapes  # of the tensors that the model needs; tied ones go by the first one's name
    of: Callable[[str], Place]
    fixed: frozenset[str] = frozenset()  # needed, but never trained, so an export copies them

    def copies(self, files: WeightFiles) -> dict[str, list[str]]:
        """For each of the model's tensors that is stored as it is, the names that hold it."""
        names = defaultdict(list)
        for name in files:
            if (place := self.of(name)).targets and not place.is_converted:
                names[place.targets[0]].append(name)
        return dict(names)


def find_places(files: WeightFiles) -> Places:
    config = read_config(files.folder)
    # Our own table spares the seconds that importing a model's code takes.
    is_stacked = any(name.endswith(".experts.gate_up_proj") for name in files)
    if can_branch(config) and not is_stacked and (expert_count(config) or _EMBEDDING in files):
        family = family_of(config)
        shapes, fixed = family.hf_shapes(), family.expert_biases
        known = {_HEAD: Place((_EMBEDDING,))} | {n: Place((n,)) for n in shapes.keys() - fixed}
        return Places(shapes, lambda name: known.get(name, Place(())), frozenset(fixed))
    return _transformers_places(config)


def mtp_tensors(files: WeightFiles, family: ModelFamily) -> list[str]:
    """Returns the names of those for multi-token prediction."""
    return [name for name in files if name.startswith(family.mtp_prefixes)]


def require_family(files: WeightFiles, family: ModelFamily) -> None:
    """Refuse a folder whose tensors are not the family's, but for multi-token prediction."""
    found = files.shapes()
    unused = {name: tuple(found[name]) for name in mtp_tensors(files, family)}
    files.require_shapes(family.hf_shapes() | unused)


def check_weights(files: WeightFiles) -> None:
    """Refuse weights from which transformers would not make the model that the config describes."""
    places, shapes = find_places(files), files.shapes()
    used = {name: place for name in files if (place := places.of(name)).targets}
    used |= {name: Place((name,)) for name in places.fixed if name in files}
    if missing := places.shapes.keys() - {t for place in used.values() for t in place.targets}:
        raise UserError(
            f"the model in {files.folder} lacks {len(missing)} tensor(s), such as {min(missing)}: "
            "its weights do not match its config.json"
        )
    if quantized := files.eight_bit() & used.keys():
        raise UserError(
            f"{files.folder} uses quantized weights, such as {min(quantized)}, which cannot be "
            "trained here"
        )
    for target, (first, *others) in places.copies(files).items():
        if shapes[first] != (expected := list(places.shapes.get(target, shapes[first]))):
            raise UserError(
                f"in {files.folder}, {first} has shape {shapes[first]}, "
                f"but config.json implies {expected}"
            )
        if different := [name for name in others if not torch.equal(files[name], files[first])]:
            raise UserError(
                f"{files.folder / 'config.json'} ties {different[0]} to {first}, but their values "
                "differ; to keep both, set tie_word_embeddings to false there"
            )


def _transformers_places(config: PreTrainedConfig) -> Places:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    from agentic_rl.weights.hf_model import auto_class

    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=False)
    tensors = model.state_dict(keep_vars=True)
    first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}
    rules: list[Any] = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    def place(name: str) -> Place:
        prefix = model.base_model_prefix
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, tensors)
        if target not in tensors:
            target, pattern = name, None
        parts = converter_of[pattern].target_patterns if pattern else [target]
        names = (target.replace(parts[0], part) for part in parts)
        return Place(
            tuple(first_name[id(tensors[n])] for n in names if n in tensors), bool(pattern)
        )

    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()  # a private name
    needed = (n for n in first_name.values() if not any(re.search(p, n) for p in optional))
    return Places({name: tuple(tensors[name].shape) for name in needed}, place)
