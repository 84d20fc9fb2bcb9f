from collections import defaultdict


def _copy_containers(value):
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device = model, load_device
        self.model_options = {"transformer_options": {}}
        self._wrappers = defaultdict(list)

    def clone(self):
        twin = ModelPatcher(self.model, self.load_device, None)
        twin.model_options = _copy_containers(self.model_options)
        twin._wrappers.update(_copy_containers(self._wrappers))
        return twin

    def set_model_optimized_attention(self, function):
        def override(_host_function, *arguments, **options):
            return function(*arguments, **options)

        if getattr(function, "container_function", None):
            override.container_function = function.container_function
        self.model_options["transformer_options"]["optimized_attention_override"] = override

    def set_model_patch_replace(self, patch, family, kind, number):
        replaced = self.model_options["transformer_options"].setdefault("patches_replace", {})
        replaced.setdefault(family, {})[kind, number] = patch

    def add_wrapper_with_key(self, kind, key, wrapper):
        self._wrappers[kind, key].append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self._wrappers.pop((kind, key), None)

    def get_all_wrappers(self, kind):
        return [wrapper for (its_kind, _), group in self._wrappers.items() if its_kind == kind for wrapper in group]
