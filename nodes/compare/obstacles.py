"""What a comparison cannot run beside."""

from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import WrappersMP, get_all_wrappers

from ..host import bypass, host_sparse
from ..models.h3 import fast
from ..models.layout import Options

# ComfyUI's own patches give the same result when called again, but for EasyCache, which the extra evaluations omit.
_TRUSTED = ("comfy.", "comfy_api.", "torch.", __name__.removesuffix("compare.obstacles"))


def _code_within_an_evaluation(patcher: Any, options: Options) -> Iterator[Any]:
    for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL):
        yield from get_all_wrappers(kind, options)
    for patches in options.get("patches", {}).values():
        yield from patches
    for patches in options.get("patches_replace", {}).values():
        yield from patches.values()
    yield from (patch for name, patch in patcher.object_patches.items() if name.startswith("diffusion_model"))
    for module in patcher.model.diffusion_model.modules():
        yield from (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        yield from (value for name, value in vars(module).items() if "forward" in name)
        if module._modules:  # A loader's own single layers, such as GGUF's, keep nothing.
            yield from (getattr(type(module), name, None) for name in ("forward", "_forward", "forward_orig"))


def _is_foreign(code: Any) -> bool:
    module = bypass.module_of(code)
    return callable(code) and not (module.startswith(_TRUSTED) or "comfy_extras" in module)


def find(patcher: Any, model_options: dict[str, Any], options: Options) -> str | None:
    """Why extra evaluations could change this render, or would tell nothing."""
    if host_sparse.has_node(patcher) or any(map(host_sparse.is_sparse, host_sparse.named_methods(patcher.model))):
        return "a tolerance has no effect beside ComfyUI's own sparse attention"
    if fast.gated_layers(patcher.model):
        return "FastH3 was trained for its own sparse attention, so neither dense attention nor a tolerance suits it"
    if bypass.is_compiled(patcher):
        return "the model is compiled, and each setting would compile it again"
    if "multigpu_clones" in model_options:
        return "the model runs on several GPUs"
    # Step caches use the first to change the model for the length of a call.
    for code in (model_options.get("model_function_wrapper"), *_code_within_an_evaluation(patcher, options)):
        if _is_foreign(code):
            return (
                f"{bypass.author(code)} has patched the model, and may keep state that extra steps would disturb. "
                "Bypass it for a comparison"
            )
    return None
