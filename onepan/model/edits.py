"""Finding what a recipe has changed in a Hugging Face model: hooks, patched functions, modules and switches."""

import sys
from collections.abc import Iterator, Mapping
from types import FunctionType

from torch import nn
from torch.nn.modules import module as all_modules
from transformers import PreTrainedModel

from onepan import parts
from onepan.errors import author_of

Snapshot = dict[str, tuple[int, dict[str, bool]]]  # each module's identity and switches

HOOK, BACKWARD_HOOK, OWN_FORWARD = "has a hook", "has a backward hook", "has a forward of its own"
PATCHED, PATCHED_FORWARD = "is patched", "has a patched forward"
CODE = (HOOK, BACKWARD_HOOK, OWN_FORWARD, PATCHED, PATCHED_FORWARD)  # edits that no short trial can prove safe
# The packages whose hooks do not change a model's results.
_HARMLESS = ("onepan.", "deepspeed.", "torch.distributed.", "transformers.modeling_utils", "transformers.utils.")
_GLOBAL_HOOKS = {
    BACKWARD_HOOK: (all_modules._global_backward_hooks, all_modules._global_backward_pre_hooks),
    HOOK: (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks),
}
_MODES = ("training", "gradient_checkpointing", "cast_input_dtype_enabled")


def snapshot(lm: nn.Module) -> Snapshot:
    def switches(module: nn.Module) -> dict[str, bool]:
        return {k: v for k, v in vars(module).items() if isinstance(v, bool) and k[0] != "_" and k not in _MODES}

    return {name: (id(module), switches(module)) for name, module in lm.named_modules()}


def _has_hook(*tables: Mapping[int, object]) -> bool:
    return any(not getattr(hook, "__module__", "").startswith(_HARMLESS) for hooks in tables for hook in hooks.values())


def is_users(function: object) -> bool:
    """Tell whether the function is the user's: neither from an installed package nor the model's remote code."""
    while isinstance(function, FunctionType):
        is_remote_code = "transformers_modules" in function.__code__.co_filename
        if author_of(function.__code__.co_filename) == "user" and not is_remote_code:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _of_module(module: nn.Module, identity: int, switches: Mapping[str, bool]) -> Iterator[str]:
    if id(module) != identity:
        yield "was replaced" if identity else "was added"
    if _has_hook(module._backward_hooks, module._backward_pre_hooks):
        yield BACKWARD_HOOK
    if _has_hook(module._forward_hooks, module._forward_pre_hooks):
        yield HOOK
    if "forward" in vars(module):
        yield OWN_FORWARD
    if is_users(getattr(type(module), "hf_class", type(module)).forward):
        yield PATCHED_FORWARD
    yield from (f"has {key} = {not was}" for key, was in switches.items() if vars(module).get(key, was) != was)


def find(lm: nn.Module, before: Snapshot) -> list[tuple[str, str]]:
    """List each edited module or function, with what was done to it. The model itself has the name ""."""
    modules = dict(lm.named_modules())
    found = [(name, edit) for name, one in modules.items() for edit in _of_module(one, *before.get(name, (0, {})))]
    found += [(name, "was removed") for name in before if name not in modules]
    for edit, tables in _GLOBAL_HOOKS.items():
        if any(is_users(hook) for hooks in tables for hook in hooks.values()):
            found += [(name, edit) for name in modules]
    files = {kind.__module__ for one in set(map(type, modules.values())) for kind in one.__mro__}
    for file in sorted(name for name in files if name.startswith("transformers.models.")):
        found += [(name, PATCHED) for name, value in vars(sys.modules[file]).items() if is_users(value)]
    return found


def described(found: list[tuple[str, str]]) -> str:
    name, edit = found[0]
    return f"{name or 'the model'} {edit}" + f" (and {len(found) - 1} more edits)" * (len(found) > 1)


def bypassed(lm: PreTrainedModel, found: list[tuple[str, str]], are_tokenwise: bool) -> dict[str, str]:
    """Map each feature that would bypass an edit to the reason. A comparison of logits might not show these."""
    head, embeddings = parts.head_name(lm), parts.name_of(lm.get_input_embeddings(), lm)
    at_head = [(name, edit) for name, edit in found if not name or f"{name}.".startswith(f"{head}.")]
    unsafe = (BACKWARD_HOOK,) if are_tokenwise else CODE  # a tree has all examples in one row
    by_feature = {
        "tree": [(name, edit) for name, edit in found if edit in unsafe],
        "head": at_head,
        "fused": [(name, edit) for name, edit in found if name != embeddings and (name, edit) not in at_head],
    }
    reasons = {feature: described(some) for feature, some in by_feature.items() if some}
    if "tree" in reasons and all(edit != BACKWARD_HOOK for _, edit in found):
        reasons["tree"] += ", and model.tokenwise_edits is not set"
    return reasons
