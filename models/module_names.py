"""From the module names that users write to the model's modules and tensors."""

from collections.abc import Callable, Collection, Iterable, Sequence

from ..errors import UserError
from .architecture import Architecture
from .config.families import EXPERTS, EXPERTS_DOWN, STACKS
from .config.vision import PROJECTOR, is_linear, tower_shapes
from .shards import fullest_shard, tensor_shapes
from .tuning import FULL


def projections(architecture: Architecture) -> list[str]:
    """The path of every linear module but the head, and of the experts' stacks."""
    shard = fullest_shard(architecture, 1, FULL)
    tower = tower_shapes(architecture.vision) if architecture.vision else {}
    in_tower = (name for name, shape in tower.items() if is_linear(name, shape))
    linears = (linear for layer in shard.layers for block in layer for linear in block.tensors.projections)
    in_layers = (piece.name for linear in linears for piece in linear.weight.pieces)
    return list(dict.fromkeys(map(_module_of, [*in_tower, *in_layers])))


def all_tensors(architecture: Architecture) -> list[str]:
    """With the head, even if it is tied."""
    return list(dict.fromkeys([*tensor_shapes(architecture), f"{architecture.names.head}.weight"]))


def lora_modules(
    architecture: Architecture, targets: Sequence[str], is_frozen: Callable[[str], bool] = lambda _: False
) -> list[str]:
    """As in PEFT, a target is the last parts of a path. Frozen modules are left out."""
    modules, names = projections(architecture), [name for name in targets if name != "all"]
    if "all" in targets:
        # As in LLaMA-Factory, this names none of the projector's modules, but reaches those that have a namesake.
        linear = (path for path in modules if not is_stack(path))
        names += (_last(path) for path in linear if not (path.startswith(PROJECTOR) or is_frozen(path)))
    names = list(dict.fromkeys(names))
    hint = "Use `all`, or some of: {}. The embedding, the head and norms train through `additional_target`."

    def matches(path: str, name: str) -> bool:
        if is_stack(path) and name in ("gate_proj", "up_proj", "down_proj"):
            return architecture.names.separate_experts and (name == "down_proj") == path.endswith(EXPERTS_DOWN)
        spellings = (*_spellings(architecture, path), *[EXPERTS] * is_stack(path))
        return any(f".{spelled}".endswith(f".{name}") for spelled in spellings)

    halves = {"gate_proj", "up_proj"} & set(names)
    if len(halves) == 1 and architecture.names.separate_experts and any(map(is_stack, modules)):
        raise UserError(
            f"`lora_target` has `{halves.pop()}`, but the experts' gate and up are one matrix. Name both, or neither."
        )
    return [path for path in _select("lora_target", names, modules, matches, hint) if not is_frozen(path)]


def is_stack(path: str) -> bool:
    """Whether this one of the `projections` is that of routed experts."""
    return path.endswith(STACKS)


def weight_of(path: str) -> str:
    return path if is_stack(path) else f"{path}.weight"


def additional_tensors(architecture: Architecture, targets: Sequence[str]) -> list[str]:
    """As in PEFT, a target is the last parts of a module's path, and that module may have others in it."""

    def matches(tensor: str, name: str) -> bool:
        return any(f".{name}." in f".{spelled}" for spelled in _spellings(architecture, tensor))

    tensors = all_tensors(architecture)
    modules = dict.fromkeys(tensor.split(".")[-2] for tensor in tensors)
    return _select("additional_target", targets, tensors, matches, f"Use some of: {', '.join(modules)}.")


def unambiguous_names(architecture: Architecture, targets: Sequence[str]) -> list[str]:
    """Older PEFT matches any ending, and takes `norm` for every `input_layernorm` too. Such a name becomes paths."""
    splits = (architecture.names.in_transformers(name).split(".") for name in all_tensors(architecture))
    paths = list(dict.fromkeys(".".join(parts[:count]) for parts in splits for count in range(1, len(parts))))
    names = []
    for target in targets:
        spelled = [(path, architecture.names.published(f"{path}.").removesuffix(".")) for path in paths]
        meant = [both[0] for both in spelled if any(f".{path}".endswith(f".{target}") for path in both)]
        names += [target] if meant == [path for path in paths if path.endswith(target)] else meant
    return names


def layer_tensors(architecture: Architecture, layers: Iterable[int], parts: Sequence[str]) -> list[str]:
    """A part is a layer's child, such as `mlp`, or `all`."""
    prefixes = tuple(architecture.names.layer_prefix.format(index=index) for index in layers)
    child_of = {
        name: name.removeprefix(prefix).partition(".")[0]
        for name in tensor_shapes(architecture)
        for prefix in prefixes
        if name.startswith(prefix)
    }
    hint = f"Use `all`, or some of: {', '.join(dict.fromkeys(child_of.values()))}."
    if not child_of:
        return []
    return _select(
        "freeze_trainable_modules", parts, child_of, lambda name, part: part in ("all", child_of[name]), hint
    )


def outer_tensors(architecture: Architecture, targets: Sequence[str]) -> list[str]:
    """Of the embedding, the last norm and the head. A tied head is the embedding."""
    names = architecture.names
    modules = [names.embedding, names.final_norm, names.head]
    chosen = _select(
        "freeze_extra_modules", targets, modules, lambda path, name: _last(path) == name, "Use some of: {}."
    )
    return [f"{names.embedding if architecture.tied and path == names.head else path}.weight" for path in chosen]


def _select(
    key: str, names: Sequence[str], paths: Collection[str], matches: Callable[[str, str], bool], hint: str
) -> list[str]:
    for name in names:
        if not any(matches(path, name) for path in paths):
            known = ", ".join(dict.fromkeys(_last(_module_of(path)) for path in paths))
            raise UserError(f"`{key}` has `{name}`, which it cannot take in this model. {hint.format(known)}")
    return [path for path in paths if any(matches(path, name) for name in names)]


def _spellings(architecture: Architecture, name: str) -> tuple[str, str]:
    return name, architecture.names.in_transformers(name)


def _module_of(tensor: str) -> str:
    return tensor.removesuffix(".weight").removesuffix(".bias")


def _last(path: str) -> str:
    return path.rpartition(".")[2]
