"""Builds any of diffusers' transformers tiny, and makes up inputs for it, from the names of its arguments."""

import inspect
import re

import diffusers.models.transformers
import torch

TEXT, SIDE, FRAMES = 6, 8, 2
ROWS = SIDE * SIDE
WIDTH = object()
CLASSES = {
    name: value
    for name, value in sorted(vars(diffusers.models.transformers).items())
    if inspect.isclass(value) and issubclass(value, diffusers.ModelMixin)
}


def shrunk(model_class):
    """One layer and two heads of the usual size. Every other width is that of the two heads."""
    usual = {name: x.default for name, x in inspect.signature(model_class).parameters.items()}
    heads = next((x for name, x in usual.items() if name.endswith("heads") and x), 1)
    width = next((usual[name] for name in ("hidden_size", "dim", "embed_dim", "dit_dim") if name in usual), 0)
    dim = (
        usual.get("attention_head_dim") or usual.get("head_dim") or width // heads or sum(usual.get("axes_dims", [64]))
    )
    config = {}
    for name, value in usual.items():
        if type(value) is not int:
            continue
        if re.search("(layers|depth|blocks)$", name):
            config[name] = min(value, 1)
        elif name.endswith("heads"):
            config[name] = 2
        elif name in ("sample_size", "sample_height", "sample_width"):
            config[name] = SIDE
        elif value >= 512 and re.search("dim|hidden_size|intermediate_size|channels", name):
            config[name] = 2 * dim
    return config, 2 * dim


def noise(*shape):
    """An input that is made once the model and its WIDTH are known."""
    return lambda model, width: torch.randn([width if size is WIDTH else size for size in shape])


PLACES = torch.cartesian_prod(torch.zeros(1), torch.arange(SIDE * 1.0), torch.arange(SIDE * 1.0))
JOINT_PLACES = torch.cat([torch.zeros(TEXT, 3), PLACES])
IS_IMAGE = torch.arange(TEXT + ROWS) >= TEXT
GRID = [torch.arange(size) for size in (FRAMES, SIDE // 2, SIDE // 2)]
# For every model that has an argument of that name.
COMMON = {
    **dict.fromkeys(("timestep", "timesteps", "t", "bb_ca_time", "local_latents_time"), torch.tensor([0.5])),
    **dict.fromkeys(
        ("encoder_attention_mask", "encoder_attention_mask_2", "encoder_hidden_states_mask", "encoder_mask"),
        (torch.arange(TEXT) < TEXT - 2)[None],
    ),
    **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.tensor([[64.0, 64.0]])),
    **dict.fromkeys(("encoder_hidden_states", "audio_encoder_hidden_states", "text_bth"), noise(1, TEXT, WIDTH)),
    **dict.fromkeys(("height", "width"), SIDE),
    "r_timestep": torch.full((1, FRAMES), 0.2),
    "pooled_projections": noise(1, WIDTH),
    "img_ids": PLACES,
    "txt_ids": torch.zeros(TEXT, 3),
    "img_shapes": [[(1, SIDE, SIDE)]],
    "num_frames": 1,
    "text_lens": torch.tensor([TEXT - 2]),
    "visual_rope_pos": GRID,
    "text_rope_pos": torch.arange(TEXT),
    "token_tags": (~IS_IMAGE).long(),
    "timestep_indices": torch.zeros(TEXT + ROWS, dtype=torch.long),
    "text_indices": torch.arange(TEXT),
    **dict.fromkeys(("image_indices", "video_indices"), torch.arange(TEXT, TEXT + ROWS)),
    "segment_ids": torch.ones(1, TEXT + ROWS, dtype=torch.long),
    "indicator": 3 - IS_IMAGE[None].long(),
}
ONE, TWO = torch.tensor([1]), torch.full((1, FRAMES), 0.5)
FOUR_AXES = {"img_ids": torch.nn.functional.pad(PLACES, (0, 1)), "txt_ids": torch.zeros(TEXT, 4)}
IDEOGRAM = {
    "hidden_states": noise(1, TEXT + ROWS, 128),
    "encoder_hidden_states": noise(1, TEXT + ROWS, WIDTH),
    "position_ids": JOINT_PLACES[None].long(),
}
H3 = {"hidden_states": noise(1, ROWS, 96), "position_ids": JOINT_PLACES}
ANIMATE = {
    "hidden_states": [torch.linspace(-1, 1, 16 * 2 * ROWS).view(16, 2, SIDE, SIDE).mul(99).sin()],
    "condition_latents": [torch.ones(20, 2, SIDE, SIDE)],
    "encoder_hidden_states": [torch.eye(TEXT, 256)],
    **dict.fromkeys(("offset_grid_sizes", "reference_grid_sizes"), torch.tensor([[2, 4, 4]])),
    "seq_len": 32,
    "origin_len": 5,
    "origin_area": [64, 64],
}


@torch.no_grad()
def reference_cache(model, _):
    cache = inspect.getmodule(model).WanAnimate2KVCache(1)
    model(**ANIMATE, timestep=ONE, kv_cache=cache, kv_cache_mode="extract")
    return cache


# What else a model needs, by the start of its name: in its config, and as inputs. None leaves an input out.
OWN = {
    "AceStep": (
        {"num_hidden_layers": 2, "sliding_window": 4},
        {"hidden_states": noise(1, ROWS, 64), "context_latents": noise(1, ROWS, 128), "timestep_r": ONE * 0.5},
    ),
    "AnyFlowFAR": ({"chunk_partition": (1, 1), "full_chunk_limit": 1}, {"timestep": TWO, "chunk_partition": [1, 1]}),
    "AnyFlowT": ({}, {"timestep": TWO}),
    "BriaFibo2": ({"injection_layer_ids": (0,)}, {"encoder_hidden_states": noise(1, 2, TEXT, WIDTH)}),
    "BriaFiboT": (
        {},
        {"text_encoder_layers": lambda model, width: 2 * [torch.randn(1, TEXT, width)], "joint_attention_kwargs": {}},
    ),
    "CogVideoX": ({"sample_frames": 5, "max_text_seq_length": TEXT}, {}),
    "ConsisID": ({"sample_frames": 5, "max_text_seq_length": TEXT}, {}),
    "Cosmos3": (
        {"vocab_size": 8},
        {
            "input_ids": torch.arange(TEXT),
            "text_indexes": torch.arange(TEXT),
            "position_ids": JOINT_PLACES.T.long(),
            "und_len": TEXT,
            "sequence_length": TEXT + ROWS,
            "vision_tokens": lambda *_: [torch.randn(1, 48, 1, 2 * SIDE, 2 * SIDE)],
            "vision_token_shapes": [(1, SIDE, SIDE)],
            **dict.fromkeys(("vision_sequence_indexes", "vision_mse_loss_indexes"), torch.arange(TEXT, TEXT + ROWS)),
            "vision_timesteps": torch.full((ROWS,), 0.5),
            "vision_noisy_frame_indexes": [ONE - 1],
        },
    ),
    "CosmosT": ({"concat_padding_mask": False}, {}),
    "DiT": ({}, {"class_labels": ONE}),
    "DreamLite": ({"in_channels": 32}, {"encoder_hidden_states": None, "encoder_attention_mask": None}),
    "EasyAnimate": ({"in_channels": 4, "out_channels": 4, "patch_size": 2}, {}),
    "Flux2": ({}, FOUR_AXES),
    "Flux3": ({}, FOUR_AXES),
    "GlmImage": (
        {"prior_vq_quantizer_codebook_size": 4},
        {"prior_token_id": ONE.expand(1, ROWS // 4), "prior_token_drop": ONE.expand(1, ROWS // 4) == 0},
    ),
    "HiDream": (
        {
            "patch_size": 2,
            "in_channels": 4,
            "caption_channels": [256, 256],
            "llama_layers": [0, 0],
            "axes_dims_rope": (64, 32, 32),
        },
        {
            "encoder_hidden_states_t5": noise(1, TEXT, 256),
            "encoder_hidden_states_llama3": noise(1, 1, TEXT, 256),
            "pooled_embeds": noise(1, WIDTH),
            "img_ids": None,
        },
    ),
    "HunyuanDiT": (
        {
            "in_channels": 4,
            "patch_size": 2,
            "text_len": TEXT,
            "text_len_t5": TEXT,
            "use_style_cond_and_image_meta_size": False,
        },
        {
            "encoder_hidden_states_t5": noise(1, TEXT, WIDTH),
            **dict.fromkeys(("text_embedding_mask", "text_embedding_mask_t5"), COMMON["encoder_mask"]),
        },
    ),
    "HunyuanVideo15": ({}, {"encoder_hidden_states_2": noise(1, TEXT, WIDTH), "image_embeds": noise(1, TEXT, WIDTH)}),
    "HunyuanVideoF": (
        {"guidance_embeds": False, "has_clean_x_embedder": True, "has_image_proj": True},
        {
            "image_embeds": noise(1, TEXT, WIDTH),
            "indices_latents": torch.arange(FRAMES),
            "latents_clean": noise(1, 16, 1, SIDE, SIDE),
            "indices_latents_clean": ONE,
            "latents_history_2x": noise(1, 16, 2, SIDE, SIDE),
            "indices_latents_history_2x": torch.arange(2),
            "latents_history_4x": noise(1, 16, 4, SIDE, SIDE),
            "indices_latents_history_4x": torch.arange(4),
        },
    ),
    "HunyuanVideoT": ({}, {"guidance": ONE * 1.0}),
    "Ideogram46": ({}, IDEOGRAM),
    "Ideogram4T": ({}, IDEOGRAM),
    "JoyImageEditPlus": ({}, {"hidden_states": noise(1, ROWS, 16, 1, 2, 2), "shape_list": [[(1, SIDE, SIDE)]]}),
    "Kandinsky6SR": ({"tile_sizes": ((64, 64),)}, {"hidden_states": noise(1, FRAMES, SIDE, SIDE, 129)}),
    "Kandinsky6T": ({}, {"hidden_states": noise(1, FRAMES, SIDE, SIDE, 33)}),
    "KandinskyS2V": (
        {},
        {
            "audio_hidden_states": noise(1, FRAMES, WIDTH),
            "reference_hidden_states": noise(1, 1, SIDE, SIDE, 16),
            "memory_hidden_states": lambda *_: [torch.randn(1, scale, SIDE, SIDE, 16) for scale in (4, 2, 1)],
            "reference_rope_pos": [ONE, *GRID[1:]],
            "memory_rope_pos": [[ONE, *2 * [torch.arange(side)]] for side in (1, 2, 4)],
            "audio_rope_pos": torch.arange(FRAMES),
        },
    ),
    "Krea2": ({}, {"encoder_hidden_states": noise(1, TEXT, 1, WIDTH), "position_ids": JOINT_PLACES}),
    "LTX2": (
        {"audio_attention_head_dim": 128},
        {"audio_hidden_states": noise(1, TEXT, 128), "audio_num_frames": TEXT, "timestep": ONE[None] * 0.5},
    ),
    "Latte": (
        {
            "in_channels": 4,
            "patch_size": 2,
            "video_length": FRAMES,
            "norm_type": "ada_norm_single",
            "caption_channels": 16,
            "cross_attention_dim": 176,
        },
        {"encoder_hidden_states": noise(1, TEXT, 16), "encoder_attention_mask": None},
    ),
    "LuminaNext": (
        {"num_kv_heads": 2},
        {"image_rotary_emb": torch.ones(SIDE, SIDE, 36, dtype=torch.cfloat), "cross_attention_kwargs": {}},
    ),
    "MiniMaxH3Image": ({}, H3 | {"pdd_step_index": 0}),
    "MiniMaxH3T": ({}, H3 | {"audio_hidden_states": noise(1, 0, 32), "audio_indices": ONE[:0]}),
    "MiniMaxMusic3R": ({}, {"inputs_embeds": noise(1, TEXT, WIDTH)}),
    "MiniMaxMusic3T": ({}, {"encoder_hidden_states": noise(1, ROWS, WIDTH)}),
    "OmniGen": (
        {
            "vocab_size": 8,
            "pad_token_id": 0,
            "rope_scaling": dict.fromkeys(("short_factor", "long_factor"), 48 * [1.0]),
        },
        {
            "input_ids": torch.arange(TEXT)[None],
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(1, 23, 23).tril(),
            "position_ids": torch.arange(23)[None],
        },
    ),
    "Prior": (
        {"num_embeddings": TEXT},
        {"hidden_states": noise(1, WIDTH), "proj_embedding": noise(1, WIDTH), "attention_mask": COMMON["encoder_mask"]},
    ),
    "QwenImage21": ({}, {"img_mask": torch.arange(TEXT + ROWS // 4)[None] >= TEXT}),
    "RFD4": (
        {
            "feats_seq": ("xt_bb_ca", "token_type"),
            "feats_cond_seq": ("time_emb_bb_ca",),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
        },
        {
            "token_type": ONE.expand(1, TEXT),
            "atom37_mask": torch.ones(1, TEXT, 37) > 0,
            "bb_ca": noise(1, TEXT, 3),
            "local_latents": noise(1, TEXT, 32),
            "padding_mask": COMMON["encoder_mask"],
            "conditioning": {
                "is_in_context_conditioning": torch.zeros(1, TEXT),
                "supports_local_latent": torch.ones(1, TEXT),
            },
        },
    ),
    "SanaT": ({"cross_attention_head_dim": 32}, {}),
    "SanaWMLTX2": (
        {"audio_attention_head_dim": 128},
        {
            "timestep": torch.ones(1, ROWS),
            "video_rotary_emb": lambda model, _: model.rope(model.rope.prepare_video_coords(1, 1, SIDE, SIDE, "cpu")),
        },
    ),
    "SanaWMT": ({"softmax_every_n": 1}, {"timestep": TWO[None], "encoder_hidden_states": noise(1, 1, TEXT, WIDTH)}),
    "StableAudio3": ({}, {"global_hidden_states": noise(1, WIDTH)}),
    "StableAudioD": ({}, {"global_hidden_states": noise(1, 1, WIDTH)}),
    "T5Film": (
        {"d_model": 64},
        {
            "encodings_and_masks": lambda *_: [(torch.randn(1, TEXT, 64), COMMON["encoder_mask"] * 1.0)],
            "decoder_input_tokens": noise(1, ROWS, 128),
            "decoder_noise_time": ONE * 0.5,
        },
    ),
    "Transformer2D": ({"in_channels": 32, "cross_attention_dim": 176}, {}),
    "TransformerTemporal": (
        {"in_channels": 32},
        {"hidden_states": noise(TEXT, 32, 2, 2), "num_frames": TEXT, "encoder_hidden_states": None},
    ),
    "WanAnimate2": (
        {"use_img_emb": False, "text_len": TEXT},
        ANIMATE | {"kv_cache": reference_cache, "kv_cache_mode": "cached"},
    ),
    "WanAnimateT": (
        {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}},
        {"pose_hidden_states": noise(1, 16, 1, SIDE, SIDE), "face_pixel_values": noise(1, 3, 1, 8, 8)},
    ),
    "WanVACE": ({"vace_layers": [0]}, {"control_hidden_states": noise(1, 96, FRAMES, SIDE, SIDE)}),
    "ZImage": (
        {},
        {"x": lambda *_: [torch.randn(16, 1, SIDE, SIDE)], "cap_feats": lambda _, width: [torch.randn(TEXT, width)]},
    ),
}
LAYOUTS = {
    "cfhw": lambda channels: (1, channels, FRAMES, SIDE, SIDE),
    "chw": lambda channels: (1, channels, SIDE, SIDE),
    "nc": lambda channels: (1, ROWS, channels),
    "fchw": lambda channels: (1, FRAMES, channels, SIDE, SIDE),
    "fhwc": lambda channels: (1, FRAMES, SIDE, SIDE, channels),
    "cn": lambda channels: (1, channels, ROWS),
}


def build(name):
    """The model, and a function that runs it."""
    config, inputs = next((own for start, own in OWN.items() if name.startswith(start)), ({}, {}))
    torch.manual_seed(0)
    sizes, width = shrunk(CLASSES[name])
    model = CLASSES[name](**sizes | config).eval()
    for weight in model.parameters():  # Many start at zero, which would hide the attention.
        if not weight.any():
            weight.data.normal_(std=0.05)
    names = inspect.signature(model.forward).parameters
    given = {key: x for key, x in COMMON.items() if key in names} | inputs
    given = {key: x(model, width) if callable(x) else x for key, x in given.items()}
    channels = next(
        (
            model.config[key]
            for key in ("in_channels", "in_visual_dim", "io_channels", "latent_dim")
            if key in model.config
        ),
        4,
    )

    @torch.no_grad()
    def run():
        torch.manual_seed(0)
        out = model(**{key: x for key, x in given.items() if x is not None})
        while not isinstance(out, torch.Tensor):
            out = out[0]
        return out

    if "hidden_states" in given or "hidden_states" not in names:
        return model, run
    errors = []
    for layout in LAYOUTS.values():
        given["hidden_states"] = torch.randn(layout(channels))
        try:
            run()
        except Exception as error:
            errors.append(error)
        else:
            return model, run
    raise ValueError(f"it takes none of the usual layouts: {errors}")
