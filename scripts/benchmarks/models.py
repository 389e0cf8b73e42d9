"""Other people's models for versus_pytorch.py, with random weights, at sizes that their users run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

EAGER = ("infer", "train")
ALL = (*EAGER, "infer-compiled", "train-compiled")


@dataclass
class Spec:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    modes: tuple[str, ...]
    layout: torch.memory_format = torch.contiguous_format
    varying_axis: int = -1
    varying_step: int = 8


class Field(nn.Module):
    """Takes the tensor out of a model's structured result."""

    def __init__(self, model: nn.Module, key: str | int) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.key]


def from_timm(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import timm

        model = timm.create_model(name)
        for module in model.modules():  # zero-initialised scales would hide whole branches from the check
            if isinstance(module, nn.BatchNorm2d):
                nn.init.uniform_(module.weight, 0.3, 0.6)
        return model

    return build


def image_vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)


def video_resnet() -> nn.Module:
    import torchvision

    return torchvision.models.video.r3d_18()


def segmenter() -> nn.Module:
    """Its code reads the input's size."""
    import torchvision

    return Field(torchvision.models.segmentation.fcn_resnet50(weights_backbone=None), "out")


def vocoder() -> nn.Module:
    import transformers

    config = transformers.SpeechT5HifiGanConfig(normalize_before=False)
    model = transformers.SpeechT5HifiGan(config)
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    return model


LAST = torch.channels_last
MODELS = {
    "resnet50": Spec(from_timm("resnet50"), (64, 3, 224, 224), ALL, LAST),
    "resnet50-nchw": Spec(from_timm("resnet50"), (64, 3, 224, 224), (*EAGER, "infer-compiled")),
    "resnet50-batch1": Spec(
        from_timm("resnet50"), (1, 3, 224, 224), ("infer", "infer-compiled", "varying"), LAST
    ),
    "convnext-tiny": Spec(from_timm("convnext_tiny"), (64, 3, 224, 224), ALL, LAST),
    "tf-efficientnet-b0": Spec(from_timm("tf_efficientnet_b0"), (64, 3, 224, 224), ALL, LAST),
    "image-vae-decoder": Spec(image_vae_decoder, (1, 4, 64, 64), (*EAGER, "infer-compiled")),
    "video-resnet": Spec(video_resnet, (8, 3, 16, 112, 112), (*EAGER, "train-compiled")),
    "segmenter": Spec(segmenter, (2, 3, 384, 384), ("varying",)),
    "vocoder": Spec(vocoder, (1, 400, 80), (*EAGER, "varying"), varying_axis=1, varying_step=3),
}
