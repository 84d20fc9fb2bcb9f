class WrappersMP:
    OUTER_SAMPLE = "outer_sample"
    SAMPLER_SAMPLE = "sampler_sample"
    APPLY_MODEL = "apply_model"
    DIFFUSION_MODEL = "diffusion_model"


class CallbacksMP:
    ON_PRE_RUN = "on_pre_run"
    ON_PREPARE_STATE = "on_prepare_state"


def add_wrapper_with_key(kind, key, wrapper, options, is_model_options=False):
    options = options["transformer_options"] if is_model_options else options
    options.setdefault("wrappers", {}).setdefault(kind, {}).setdefault(key, []).append(wrapper)


def get_all_wrappers(kind, options):
    return [wrapper for group in options.get("wrappers", {}).get(kind, {}).values() for wrapper in group]


def copy_nested_dicts(value):
    if isinstance(value, dict):
        return {key: copy_nested_dicts(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


class WrapperExecutor:
    def __init__(self, innermost, owner, wrappers):
        self._innermost, self.class_obj, self._wrappers = innermost, owner, wrappers

    @classmethod
    def new_class_executor(cls, *arguments):
        return cls(*arguments)

    def execute(self, *arguments, **options):
        if not self._wrappers:
            return self._innermost(*arguments, **options)
        inner = WrapperExecutor(self._innermost, self.class_obj, self._wrappers[1:])
        return self._wrappers[0](inner, *arguments, **options)

    __call__ = execute
