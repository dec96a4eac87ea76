"""More kinds of model, each at two sizes and in two dtypes: `convnext-small`, `convnext-large-bf16` and so on."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.generation import GENERATION, quantised
from benchmarks.workloads import WORKLOADS, Apply, Inference, Workload, normal, seeded, text_model, tokens, vision_model


class HalfInference(Inference):
    """With weights and inputs in bfloat16, where each contender rounds in its own places."""

    tolerance = 0.1

    def inputs(self, seed: int = 0) -> tuple[Tensor, ...]:
        return tuple(x.bfloat16() if x.is_floating_point() else x for x in super().inputs(seed))


def vision(name: str, large: bool) -> Inference:
    return Inference(vision_model(name), normal(8 if large else 1, 3, 224, 224))


def text(architecture: str, large: bool, **config: object) -> Inference:
    return Inference(text_model(architecture, **config), tokens(4, 256) if large else tokens(1, 16))


def t5(large: bool) -> Inference:
    from transformers import T5Config, T5Model

    model = Apply(lambda model, ids: model(ids, decoder_input_ids=ids)[0], T5Model(T5Config(use_cache=False)))
    return Inference(model, tokens(2, 256) if large else tokens(1, 16))


def audio(architecture: str, config_name: str, shape: tuple[int, ...], **config: object) -> Inference:
    import transformers

    model = getattr(transformers, architecture)(getattr(transformers, config_name)(**config))
    return Inference(
        Apply(lambda model, x: model(x)[0], model.encoder if "Whisper" in architecture else model), normal(*shape)
    )


def unet(large: bool) -> Inference:
    """A diffusion model's denoiser: group norms, SiLU, attention in the middle, and both kinds of upsampling."""

    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))

    def denoise(stem, down1, down2, attention, up2, widen, up1, head, x):
        top = stem(x)
        middle = down1(F.avg_pool2d(top, 2))
        bottom = down2(F.avg_pool2d(middle, 2))
        pixels = bottom.flatten(2).transpose(1, 2)
        bottom = bottom + attention(pixels, pixels, pixels, need_weights=False)[0].transpose(1, 2).view_as(bottom)
        middle = up2(torch.cat([F.interpolate(bottom, scale_factor=2), middle], 1))
        return head(up1(torch.cat([widen(middle), top], 1)))

    downward = nn.Conv2d(4, 64, 3, padding=1), block(64, 128), block(128, 256)
    upward = block(384, 128), nn.ConvTranspose2d(128, 64, 4, 2, 1), block(128, 64), block(64, 4)
    model = Apply(denoise, *downward, nn.MultiheadAttention(256, 4, batch_first=True), *upward)
    return Inference(model, normal(4, 4, 64, 64) if large else normal(1, 4, 32, 32))


def recommender(large: bool) -> Inference:
    """Eight bags of embeddings, their pairwise products, and two MLPs."""

    def score(bags, bottom, top, dense, ids):
        features = torch.stack([bottom(dense), *(bag(ids[:, index]) for index, bag in enumerate(bags))], 1)
        return top(torch.cat([features[:, 0], (features @ features.mT).flatten(1)], 1))

    bags = nn.ModuleList(nn.EmbeddingBag(50_000, 64) for _ in range(8))
    bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 64))
    top = nn.Sequential(nn.Linear(64 + 81, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))
    rows = 2048 if large else 16
    return Inference(
        Apply(score, bags, bottom, top), lambda: (torch.randn(rows, 13), torch.randint(50_000, (rows, 8, 10)))
    )


def graph_network(large: bool) -> Inference:
    """Three rounds of gathering along edges and summing into nodes."""

    def propagate(layers, x, edges):
        for layer in layers:
            x = layer(x + torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) / 8).relu()
        return x

    nodes = 20_000 if large else 500
    model = Apply(propagate, nn.ModuleList(nn.Linear(64, 64) for _ in range(3)))
    return Inference(model, lambda: (torch.randn(nodes, 64), torch.randint(nodes, (2, 8 * nodes))))


DECODER = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
ARCHITECTURES: dict[str, Callable[[bool], Inference]] = {
    "convnext": partial(vision, "convnext_tiny"),
    "efficientnet": partial(vision, "efficientnet_b0"),
    "regnet": partial(vision, "regnet_y_800mf"),
    "densenet": partial(vision, "densenet121"),
    "shufflenet": partial(vision, "shufflenet_v2_x1_0"),
    "swin": partial(vision, "swin_t"),
    "t5": t5,
    "qwen": partial(text, "Qwen3Model", intermediate_size=1536, vocab_size=32_000, head_dim=64, **DECODER),
    "mixtral": partial(text, "MixtralModel", intermediate_size=512, **DECODER),
    "whisper": lambda large: audio("WhisperModel", "WhisperConfig", (2 if large else 1, 80, 3000)),
    "wav2vec2": lambda large: audio(
        "Wav2Vec2Model", "Wav2Vec2Config", (1, 80_000 if large else 16_000), num_hidden_layers=2
    ),
    "unet": unet,
    "recommender": recommender,
    "graph": graph_network,
}


def build(name: str, is_large: bool, is_half: bool) -> Workload:
    workload = ARCHITECTURES[name](is_large)
    return HalfInference(workload.model.bfloat16(), workload.sample) if is_half else workload


VARIED = {
    f"{name}-{size}{half}": seeded(
        partial(build, name, size == "large", bool(half)), f"{name}, {size}{half and ', bfloat16'}"
    )
    for name, size, half in product(ARCHITECTURES, ("small", "large"), ("", "-bf16"))
}


class QuantisedInference(Inference):
    """An activation that rounds the other way changes by a whole step."""

    tolerance = 0.1


def in_int8(name: str) -> Workload:
    workload = WORKLOADS[name]()
    model = quantised(workload.model, "dynamic")
    model.build_unquantised = lambda: WORKLOADS[name]().model.eval()  # Another runtime quantises for itself.
    return QuantisedInference(model, workload.sample)


QUANTISED = {f"{name}-int8": seeded(partial(in_int8, name), f"{name}, dynamic int8") for name in ("minilm", "bert")}
CATALOGUE = WORKLOADS | GENERATION | VARIED | QUANTISED
