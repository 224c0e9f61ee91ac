"""Export varied PyTorch modules as users do today, with `dynamo=True`, into CORPUS/exports/.

    python -m venv ENV
    ENV/bin/pip install torch==2.14.1 torchvision==0.29.1 transformers diffusers timm onnxscript
    ENV/bin/python make_exports.py CORPUS [NAME ...]

For each NAME it writes NAME.onnx, and two samples of different sizes in NAME.samples/. The architectures are their
publishers', most of them made smaller. The weights are random and seeded, so nothing is downloaded.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional
from torchvision.models import detection

MAKERS = {}


class Export(NamedTuple):
    model: nn.Module
    samples: list[dict]  # any axis whose length differs between the two is exported as dynamic
    forward: Callable | None = None  # in place of the model's own


def exported(make):
    MAKERS[make.__name__] = make
    return make


def pictures(*sizes, channels=3):
    return [{"x": torch.randn(batch, channels, height, width)} for batch, height, width in sizes]


def tokens(batch, length):
    return torch.randint(3, 200, (batch, length))


def settled(model, forward, *example):
    """With the batch statistics of the example, so that random layers neither vanish nor explode."""
    norms = [each for each in model.eval().modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    forward(*example)
    for norm in norms:
        norm.running_var += 0.1 * norm.running_var.mean()
    return model.eval()


def stirred(model, deviation=0.1):
    """Parameters that start as one value, such as biases and layer scales, would hide a wrong fold."""
    for parameter in model.parameters():
        if parameter.numel() > 1 and parameter.is_floating_point() and parameter.min() == parameter.max():
            parameter += deviation * torch.randn_like(parameter)
    return model


def classifier(model, side=224):
    samples = pictures((1, side, side), (1, side + 32, side - 32))
    return Export(settled(stirred(model), model, torch.randn(4, 3, side, side)), samples)


@exported
def mobilenet_v3():
    return classifier(torchvision.models.mobilenet_v3_small())


@exported
def efficientnet():
    return classifier(torchvision.models.efficientnet_b0())


@exported
def shufflenet():
    return classifier(torchvision.models.shufflenet_v2_x1_0())


@exported
def convnext():
    return classifier(timm.create_model("convnext_atto", conv_mlp=False))


@exported
def mobilevit():
    model = timm.create_model("mobilevit_xxs")
    return Export(settled(model, model, torch.randn(2, 3, 256, 256)), pictures((2, 256, 256), (1, 256, 256)))


@exported
def swin():
    model = torchvision.models.SwinTransformer([4, 4], 48, [2, 2], [3, 6], [7, 7], num_classes=10)
    return Export(stirred(model), pictures((2, 112, 112), (3, 112, 112)))


@exported
def segmenter():
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    settled(model, model, torch.randn(4, 3, 160, 160))
    return Export(model, pictures((1, 256, 256), (1, 160, 200)), lambda x: model(x)["out"])


@exported
def segformer():
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(depths=[1, 1, 1, 1]))
    return Export(stirred(model), pictures((1, 256, 256), (1, 160, 192)), lambda x: model(x).logits)


@exported
def depth():
    backbone = hf.Dinov2Config(
        hidden_size=96,
        num_hidden_layers=4,
        num_attention_heads=3,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = hf.DepthAnythingConfig(backbone_config=backbone, reassemble_hidden_size=96, initializer_range=0.06)
    model = stirred(hf.DepthAnythingForDepthEstimation(config))
    return Export(model, pictures((1, 196, 196), (1, 140, 168)), lambda x: model(x).predicted_depth)


@exported
def super_resolution():
    """ESPCN, whose activation is tanh."""
    layers = nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    model = nn.Sequential(*layers, nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3))
    return Export(model, pictures((1, 224, 224), (1, 90, 130), channels=1))


@exported
def swin2sr():
    config = hf.Swin2SRConfig(embed_dim=60, depths=[2], num_heads=[6], upsampler="pixelshuffledirect")
    model = stirred(hf.Swin2SRForImageSuperResolution(config))
    return Export(model, pictures((2, 64, 64), (1, 64, 64)), lambda x: model(x).reconstruction)


def warp(mode):
    """Features, moved by a flow that is predicted from them."""
    model = nn.ModuleList([nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 2, 3, padding=1)])

    def forward(x):
        features = model[0](x).relu()
        rows, columns = (torch.arange(size) * 2 / size - 1 for size in x.shape[2:])
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1) + model[1](features).permute(0, 2, 3, 1)
        return functional.grid_sample(features, grid, mode, align_corners=False)

    return Export(model, pictures((1, 96, 96), (1, 40, 56)), forward)


@exported
def bilinear_warp():
    return warp("bilinear")


@exported
def bicubic_warp():
    return warp("bicubic")


@exported
def deformable():
    offsets, convolve = nn.Conv2d(8, 27, 3, padding=1), torchvision.ops.DeformConv2d(8, 16, 3, padding=1)

    def forward(x):
        moves, mask = offsets(x).split([18, 9], 1)
        return convolve(x, moves, mask.sigmoid())

    return Export(nn.ModuleList([offsets, convolve]), pictures((1, 32, 32), (1, 20, 28), channels=8), forward)


def small_resnet(*stages):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 1, 1]}
    return hf.ResNetConfig(**sizes, layer_type="basic", out_features=list(stages))


def with_best_boxes(model, samples):
    def forward(x):
        found = model(x)
        scores, places = found.logits.sigmoid().flatten(1).topk(10)
        classes = found.logits.shape[-1]
        boxes = found.pred_boxes.gather(1, (places // classes)[..., None].expand(-1, -1, 4))
        return torchvision.ops.box_convert(boxes, "cxcywh", "xyxy"), scores, places % classes

    return Export(model, samples, forward)


@exported
def detr():
    sizes = {"d_model": 128, "encoder_ffn_dim": 512, "decoder_ffn_dim": 512, "encoder_layers": 3, "decoder_layers": 3}
    config = hf.DetrConfig(backbone_config=small_resnet("stage4"), **sizes, num_labels=10, init_std=0.1)
    return with_best_boxes(stirred(hf.DetrForObjectDetection(config)), pictures((1, 320, 320), (1, 192, 256)))


@exported
def rt_detr():
    backbone = hf.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    encoder = {"encoder_in_channels": [32, 64, 128], "encoder_hidden_dim": 64, "encoder_ffn_dim": 128}
    decoder = {"decoder_in_channels": [64] * 3, "d_model": 64, "decoder_ffn_dim": 128, "decoder_layers": 2}
    config = hf.RTDetrConfig(backbone_config=backbone, **encoder, **decoder, num_queries=30, num_labels=10)
    model = stirred(hf.RTDetrForObjectDetection(config))
    return with_best_boxes(settled(model, model, torch.randn(2, 3, 256, 256)), pictures((2, 256, 256), (1, 256, 256)))


@exported
def one_stage_detector():
    """In the manner of YOLO: a grid of boxes, a threshold, and NMS for each class."""
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 4, 2), nn.SiLU(), nn.Conv2d(16, 4 * 8 + 5, 4, 2, 1))

    def forward(x):
        head = model(x)[0] * 8
        rows, columns = torch.meshgrid(torch.arange(head.shape[1]), torch.arange(head.shape[2]), indexing="ij")
        centers = torch.stack([columns, rows]).flatten(1) + 0.5
        bins, classes = head.flatten(1).split([32, 5])
        distances = (bins.view(4, 8, -1).softmax(1) * torch.arange(8.0)[:, None]).sum(1)
        boxes = 8 * torch.cat([centers - distances[:2], centers + distances[2:]]).T
        scores, labels = classes.sigmoid().max(0)
        boxes, labels, scores = (each[scores > 0.8] for each in (boxes, labels, scores))
        kept = torchvision.ops.nms(boxes + 4096 * labels[:, None], scores, 0.45)
        return boxes[kept], scores[kept], labels[kept]

    return Export(model, pictures((1, 160, 160), (1, 96, 128)), forward)


@exported
def two_stage_detector():
    """In the manner of Mask R-CNN, on torchvision's own pyramid, box arithmetic, NMS and RoIAlign."""
    stages = nn.ModuleList([nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 32, 2, 2)])
    pyramid, propose = torchvision.ops.FeaturePyramidNetwork([16, 32], 16), detection.rpn.RPNHead(16, 1)
    classify, draw = nn.Linear(16 * 49, 4), detection.mask_rcnn.MaskRCNNPredictor(16, 8, 4)

    def forward(x):
        fine = stages[0](x).relu()
        level = pyramid({"fine": fine, "coarse": stages[1](fine)})["fine"]
        (objectness,), (deltas,) = propose([20 * level])
        rows, columns = torch.meshgrid(torch.arange(level.shape[2]), torch.arange(level.shape[3]), indexing="ij")
        centers = 8 * (torch.stack([columns, rows]).flatten(1) + deltas[0, :2].flatten(1))
        boxes = torch.cat([centers, 32 * deltas[0, 2:].flatten(1).clamp(max=2).exp()]).T
        scores, best = objectness.flatten().topk(50)
        boxes = torchvision.ops.box_convert(boxes[best], "cxcywh", "xyxy").clamp(min=0)
        boxes = boxes[torchvision.ops.nms(boxes, scores, 0.5)]
        crops = torchvision.ops.roi_align(level, functional.pad(boxes, (1, 0)), 7, 1 / 8, 2, aligned=True)
        labels = classify(crops.flatten(1)).argmax(1)
        return boxes, labels, draw(crops).sigmoid()[torch.arange(labels.shape[0]), labels]

    model = nn.ModuleList([stages, pyramid, propose, classify, draw])
    return Export(model, pictures((1, 160, 160), (1, 96, 128)), forward)


@exported
def diffusion_unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=48,
        norm_num_groups=8,
    )
    samples = [
        {"latent": torch.randn(2, 4, *size), "step": torch.tensor([step, step]), "text": torch.randn(2, words, 48)}
        for size, step, words in (((32, 32), 981, 12), ((16, 24), 20, 7))
    ]
    return Export(stirred(model), samples, lambda latent, step, text: model(latent, step, text).sample)


@exported
def diffusion_decoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = stirred(diffusers.AutoencoderKL(block_out_channels=(32, 64), norm_num_groups=8, **blocks))

    def forward(x):
        return (model.decode(x).sample * 127.5 + 127.5).permute(0, 2, 3, 1)

    return Export(model, pictures((1, 32, 32), (1, 16, 24), channels=4), forward)


@exported
def istft_vocoder():
    """In the manner of Vocos: it predicts magnitudes and phases."""
    mix, norm = nn.Conv1d(80, 128, 7, padding=3), nn.LayerNorm(128)
    head = nn.Sequential(nn.Linear(128, 384), nn.GELU(), nn.Linear(384, 2 * 257))
    window = torch.hann_window(512)

    def forward(mel):
        magnitude, phase = head(norm(mix(mel).transpose(1, 2))).transpose(1, 2).chunk(2, 1)
        return torch.istft(torch.polar(magnitude.exp().clamp(max=100), phase), 512, 128, window=window)

    samples = [{"mel": torch.randn(1, 80, frames)} for frames in (100, 37)]
    return Export(nn.ModuleList([mix, norm, head]), samples, forward)


@exported
def denoiser():
    """A mask on a spectrogram, from a GRU."""
    recur, mask, window = nn.GRU(129, 64, batch_first=True), nn.Linear(64, 129), torch.hann_window(256)

    def forward(wave):
        spectrum = torch.stft(wave, 256, 64, window=window, return_complex=True)
        gains = mask(recur(spectrum.abs().log1p().transpose(1, 2))[0]).sigmoid().transpose(1, 2)
        return torch.istft(
            torch.view_as_complex(torch.view_as_real(spectrum) * gains[..., None]), 256, 64, window=window
        )

    return Export(nn.ModuleList([recur, mask]), [{"wave": torch.randn(batch, 768)} for batch in (2, 1)], forward)


@exported
def hifigan():
    config = hf.SpeechT5HifiGanConfig(upsample_initial_channel=64, initializer_range=0.05, normalize_before=False)
    return Export(hf.SpeechT5HifiGan(config), [{"mel": torch.randn(1, frames, 80)} for frames in (40, 13)])


@exported
def wav2vec2():
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}
    model = stirred(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**sizes, conv_dim=[128] * 7)))
    return Export(model, [{"wave": torch.randn(1, count)} for count in (32000, 9000)], lambda x: model(x).logits)


def one_step(model, layers, heads, size, memory=None):
    """One token of a decoder, which takes its cache and gives a longer one. `memory` is an encoder's width."""

    def sample(past, source):
        found = {"ids": tokens(1, 1), "cache": torch.randn(layers, 2, 1, heads, past, size)}
        if memory:
            found |= {"memory": torch.randn(1, source, memory), "cross": torch.randn(layers, 2, 1, heads, source, size)}
        return found

    def forward(ids, cache, encoded=None, cross=None):
        own = hf.DynamicCache([(keys, values) for keys, values in cache])
        if memory:
            both = hf.EncoderDecoderCache(own, hf.DynamicCache([(keys, values) for keys, values in cross]))
            found = model(decoder_input_ids=ids, encoder_outputs=(encoded,), past_key_values=both, use_cache=True)
        else:
            found = model(ids, past_key_values=own, use_cache=True)
        return found.logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in own.layers])

    return Export(stirred(model), [sample(9, 20), sample(3, 11)], forward)


@exported
def t5_with_cache():
    config = hf.T5Config(vocab_size=200, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    return one_step(hf.T5ForConditionalGeneration(config), 2, 4, 16, memory=64)


@exported
def whisper_with_cache():
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
    config = hf.WhisperConfig(vocab_size=200, d_model=64, decoder_ffn_dim=256, **sizes, **ids)
    return one_step(hf.WhisperForConditionalGeneration(config), 2, 4, 16, memory=64)


@exported
def llama_with_cache():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return one_step(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, num_hidden_layers=2, **sizes)), 2, 2, 16)


def padded_texts(*sizes):
    samples = [{"ids": tokens(*size), "mask": torch.ones(size, dtype=torch.long)} for size in sizes]
    for sample in samples:
        sample["mask"][-1, -2:] = 0
    return samples


TEXT_ENCODER = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


@exported
def deberta():
    relative = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    model = stirred(hf.DebertaV2Model(hf.DebertaV2Config(**TEXT_ENCODER, intermediate_size=512, **relative)))
    return Export(model, padded_texts((2, 40), (3, 9)), lambda ids, mask: model(ids, mask).last_hidden_state)


@exported
def clip_text():
    config = hf.CLIPTextConfig(**TEXT_ENCODER, intermediate_size=512, bos_token_id=0, eos_token_id=2)
    model = stirred(hf.CLIPTextModelWithProjection(config))

    def forward(ids, mask):
        return functional.normalize(model(ids, mask).text_embeds)

    return Export(model, padded_texts((2, 40), (3, 9)), forward)


@exported
def transformer():
    model = nn.Transformer(64, 4, 2, 2, 128, dropout=0, batch_first=True)

    def forward(source, target, padding):
        causal = torch.full((target.shape[1],) * 2, -torch.inf).triu(1)
        return model(source, target, tgt_mask=causal, tgt_is_causal=True, memory_key_padding_mask=padding > 0)

    samples = [
        {"source": torch.randn(batch, n, 64), "target": torch.randn(batch, m, 64), "padding": torch.eye(batch, n)}
        for batch, n, m in ((2, 30, 12), (3, 7, 5))
    ]
    return Export(stirred(model), samples, forward)


@exported
def tagger():
    model = nn.ModuleList([nn.Embedding(200, 32), nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True)])
    model.append(nn.Linear(96, 9))
    samples = [{"ids": tokens(batch, 12)} for batch in (2, 1)]
    return Export(model, samples, lambda ids: model[2](model[1](model[0](ids))[0]).log_softmax(-1))


@exported
def graph_attention():
    project, score = nn.Linear(16, 32), nn.Linear(64, 1)

    def forward(nodes, edges):
        features, (source, target) = project(nodes), edges
        logits = functional.leaky_relu(score(torch.cat([features[source], features[target]], 1)))[:, 0]
        zeros = torch.zeros_like(nodes[:, 0])
        weights = (logits - zeros.scatter_reduce(0, target, logits, "amax", include_self=False)[target]).exp()
        weights = weights / zeros.index_add(0, target, weights)[target]
        return functional.elu(torch.zeros_like(features).index_add(0, target, weights[:, None] * features[source]))

    samples = [{"nodes": torch.randn(n, 16), "edges": torch.randint(0, n, (2, 4 * n))} for n in (50, 11)]
    return Export(nn.ModuleList([project, score]), samples, forward)


@exported
def recommender():
    bag, head = nn.EmbeddingBag(200, 16), nn.Linear(3, 1)

    def forward(seen, liked, numbers):
        features = torch.stack([bag(seen), bag(liked), numbers], 1)
        rows, columns = torch.triu_indices(3, 3, 1)
        return head(torch.einsum("bik,bjk->bij", features, features)[:, rows, columns]).sigmoid()

    samples = [{"seen": tokens(n, 5), "liked": tokens(n, 3), "numbers": torch.randn(n, 16)} for n in (8, 3)]
    return Export(nn.ModuleList([bag, head]), samples, forward)


@exported
def segnet():
    model = nn.ModuleList([nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 5, 1)])

    def forward(x):
        pooled, places = functional.max_pool2d(model[0](x).relu(), 2, return_indices=True)
        return model[2](functional.max_unpool2d(model[1](pooled), places, 2)).argmax(1).to(torch.uint8)

    return Export(model, pictures((1, 64, 64), (1, 24, 40)), forward)


class Wrapper(nn.Module):
    def __init__(self, model, forward):
        super().__init__()
        self.model, self.run = model, forward

    def forward(self, *inputs):
        return self.run(*inputs)


@torch.no_grad()
def build(folder, name):
    torch.manual_seed(0)
    model, samples, forward = MAKERS[name]()
    first, second = samples
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(x.shape) if size != second[key].shape[axis]}
        for key, x in first.items()
    )
    wrapper, example = Wrapper(model, forward or model.__call__).eval(), tuple(first.values())
    options = {"input_names": list(first), "dynamic_shapes": (dynamic,), "verbose": False}
    torch.onnx.export(wrapper, example, folder / f"{name}.onnx", dynamo=True, **options)
    (folder / f"{name}.samples").mkdir(exist_ok=True)
    for index, sample in enumerate(samples):
        np.savez(folder / f"{name}.samples" / f"{index}.npz", **{key: x.numpy() for key, x in sample.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    exports = Path(sys.argv[1]) / "exports"
    exports.mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or MAKERS:
        build(exports, each)
        print(each, flush=True)
