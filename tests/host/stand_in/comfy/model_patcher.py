from collections import defaultdict

from . import model_management


def _copy_containers(value):
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device = model, load_device
        self.model_options = {"transformer_options": {}}
        self._wrappers = defaultdict(list)
        self.callbacks, self.object_patches, self.patches = {}, {}, {}

    def clone(self):
        twin = ModelPatcher(self.model, self.load_device, None)
        twin.model_options = _copy_containers(self.model_options)
        twin._wrappers.update(_copy_containers(self._wrappers))
        twin.callbacks, twin.object_patches = _copy_containers(self.callbacks), dict(self.object_patches)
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

    def get_wrappers(self, kind, key):
        return self._wrappers.get((kind, key), [])

    def add_callback_with_key(self, kind, key, callback):
        self.callbacks.setdefault(kind, {}).setdefault(key, []).append(callback)

    def remove_callbacks_with_key(self, kind, key):
        self.callbacks.get(kind, {}).pop(key, None)

    def get_callbacks(self, kind, key):
        return self.callbacks.get(kind, {}).get(key, [])

    def get_all_callbacks(self, kind):
        return [callback for group in self.callbacks.get(kind, {}).values() for callback in group]

    def add_object_patch(self, name, patch):
        self.object_patches[name] = patch

    def get_free_memory(self, device):
        return model_management.get_free_memory(device)

    def is_dynamic(self):
        return False

    def model_patches_models(self):
        patches = self.model_options["transformer_options"].get("patches_replace", {}).get("dit", {}).values()
        return [model for patch in patches for model in getattr(patch, "models", list)()]
