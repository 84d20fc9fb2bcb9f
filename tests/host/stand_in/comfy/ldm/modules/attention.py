import torch

REGISTERED_ATTENTION_FUNCTIONS = {}
register_attention_function = REGISTERED_ATTENTION_FUNCTIONS.setdefault
get_attention_function = REGISTERED_ATTENTION_FUNCTIONS.__getitem__


class AttentionTensorContainer:
    def __init__(self, tensor):
        self._held = [tensor]

    def peek(self):
        if not self._held:
            raise RuntimeError("the container is empty")
        return self._held[0]

    def take(self):
        self.peek()
        return self._held.pop()


class ComfyAttention(torch.nn.Module):
    """The attention that a checkpoint names for one layer."""

    method = function = None


def wrap_attn(backend):
    def dispatch(q, k, v, *rest, preferred_attention=None, **options):
        target, leading = dispatch, ()
        if "_inside_attn_wrapper" not in options:
            options["_inside_attn_wrapper"] = True
            override = options.get("transformer_options", {}).get("optimized_attention_override")
            if override:
                target, leading = override, (backend,)
            elif preferred_attention and preferred_attention.function:
                return preferred_attention.function(q, k, v, *rest, **options)
        if isinstance(q, AttentionTensorContainer):
            if getattr(target, "container_function", None):
                return target.container_function(q, k, v, *rest, **options)
            q, k, v = q.take(), k.take(), v.take()
        return (target if leading else backend)(*leading, q, k, v, *rest, **options)

    dispatch.container_function = None
    return dispatch


@wrap_attn
def attention_pytorch(
    q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **options
):
    if not skip_reshape:
        dim = q.shape[2] // heads
        q, k, v = (x.reshape(*x.shape[:2], -1, dim).permute(0, 2, 1, 3) for x in (q, k, v))
    if mask is not None and mask.dim() == 3:
        mask = mask[:, None]
    chosen = {name: options[name] for name in ("scale", "enable_gqa") if name in options}
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **chosen)
    return result if skip_output_reshape else result.permute(0, 2, 1, 3).reshape(q.shape[0], q.shape[2], -1)


register_attention_function("pytorch", attention_pytorch)
optimized_attention = attention_pytorch
