"""Checks `convert(fuse=True)` on other people's models, with random weights and small inputs, on the CPU.

It needs timm, torchvision, diffusers and transformers. The exit status is 1 if a model disagrees with
PyTorch, in inference or in training, or if under 90% of the eval-mode batch norms that directly follow a
convolution are fused.
"""

import argparse
import copy
import sys
from functools import partial
from unittest import mock

import diffusers
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import tuner
from tuner.torch import fused, fused_norm

MIN_SHARE = 0.9
TOLERANCE = 1e-4  # relative L2 distance, in fp32
TRAINING_TOLERANCE = 1e-2  # or three times PyTorch's own distance
BATCH = 3  # in training
IMAGE = (1, 3, 64, 64)

TIMM = """resnet50 resnetv2_50 resnext26ts seresnet18 resnest14d res2net50_26w_4s tf_efficientnet_b0
    efficientnetv2_rw_t mobilenetv3_small_100 mobilenetv4_conv_small mixnet_s regnety_002 repvgg_a0
    ghostnet_050 densenet121 dla34 cspdarknet53 hrnet_w18_small convnext_atto nf_resnet26 mobilevit_xxs
    fastvit_t8"""
TORCHVISION = """resnet18 mobilenet_v2 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x0_5 regnet_x_400mf
    mnasnet0_5"""
TRANSFORMERS = {
    "ResNet": {"depths": [1, 1, 1, 1]},
    "RegNet": {"depths": [1, 1, 1, 1]},
    "MobileNetV2": {},
    "MobileViT": {},
    "ConvNext": {"depths": [1, 1, 1, 1]},
}


def from_transformers(name, **settings):
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings))


def vocoder():
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(upsample_initial_channel=64))
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model


def catalogue():
    """Each model's name, what builds it, and its inputs. A tuple stands for a random tensor of that shape."""
    for name in TIMM.split():
        yield f"timm/{name}", partial(timm.create_model, name), [IMAGE]
    for name in TORCHVISION.split():
        yield f"torchvision/{name}", partial(torchvision.models.get_model, name), [IMAGE]
    yield "torchvision/r3d_18", torchvision.models.video.r3d_18, [(1, 3, 4, 32, 32)]
    segmenter = torchvision.models.segmentation.lraspp_mobilenet_v3_large
    yield "torchvision/lraspp", partial(segmenter, weights_backbone=None), [IMAGE]
    yield (
        "torchvision/frozen-fpn",
        partial(resnet_fpn_backbone, backbone_name="resnet50", weights=None),
        [IMAGE],
    )
    for name, settings in TRANSFORMERS.items():
        yield f"transformers/{name}", partial(from_transformers, name, **settings), [IMAGE]
    yield "transformers/HifiGan", vocoder, [(1, 8, 80)]
    widths = {"block_out_channels": (32, 32, 64, 64)}
    yield "diffusers/UNet2D", partial(diffusers.UNet2DModel, **widths), [(1, 3, 32, 32), 10]
    yield "diffusers/AutoencoderKL", diffusers.AutoencoderKL, [(1, 3, 32, 32)]
    yield "diffusers/AutoencoderTiny", diffusers.AutoencoderTiny, [(1, 3, 32, 32)]


def is_norm(module):
    return getattr(module, "running_var", None) is not None


def with_statistics(model):
    """Default statistics and zero scales would hide a norm that is applied wrongly."""
    for norm in filter(is_norm, model.modules()):
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.8, 1.5)
        if norm.weight is not None:
            norm.weight.uniform_(0.5, 1)
            norm.bias.normal_(0, 0.1)
    return model.eval()


def run_plain(model, inputs):
    """The output, and how many norms were given a convolution layer's own result."""
    results, count = [], 0

    def note(_module, arguments):
        nonlocal count
        count += any(arguments[0] is each for each in results)

    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.register_forward_hook(lambda _module, _arguments, result: results.append(result))
        elif is_norm(module):
            module.register_forward_pre_hook(note)
    return model(*inputs), count


def run_fused(model, inputs):
    """The output, and how many norms ran inside one of convtune's convolutions."""
    convolve, count = fused.Convolution.by_convtune, 0
    # A frozen norm arrives as a scale. So does a layer scale, which must not count.
    is_frozen = any(is_norm(each) and not hasattr(each, "momentum") for each in model.modules())
    operand = "scale" if is_frozen else "mean"

    def counting(call, tensors):
        nonlocal count
        result = convolve(call, tensors)
        count += result is not None and operand in call.names
        return result

    with mock.patch.object(fused.Convolution, "by_convtune", counting):
        return model(*inputs), count


def distance(ours, theirs):
    pairs = zip(tree_leaves(ours), tree_leaves(theirs), strict=True)
    return max(float((a - b).norm() / b.norm()) for a, b in pairs if isinstance(b, torch.Tensor))


def training_step(model, inputs):
    """The outputs, all gradients as one vector, and all running statistics as another."""
    torch.manual_seed(1)
    with torch.enable_grad():
        outputs = [leaf for leaf in tree_leaves(model.train()(*inputs)) if isinstance(leaf, torch.Tensor)]
        weights = torch.Generator().manual_seed(2)
        sum((y * torch.randn(y.shape, generator=weights)).sum() for y in outputs).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    vectors = gradients, [torch.ones(1), *model.buffers()]
    return outputs, *(torch.cat([tensor.flatten().double() for tensor in tensors]) for tensors in vectors)


def check_training(plain, ours, inputs):
    """Our distance from PyTorch, its own when the inputs' last bits change, and how many norms ran fused.

    Batch statistics of small inputs magnify rounding errors, and a ReLU that flips changes a gradient.
    """
    by_convtune, count = fused_norm.Norm.by_convtune, 0

    def counting(call, tensors):
        nonlocal count
        count += 1
        return by_convtune(call, tensors)

    nudged = [x * (1 + 1e-6 * torch.randn_like(x)) if isinstance(x, torch.Tensor) else x for x in inputs]
    rounded, expected = training_step(copy.deepcopy(plain), nudged), training_step(plain, inputs)
    with mock.patch.object(fused_norm.Norm, "by_convtune", counting):
        found = training_step(ours, inputs)
    return distance(found, expected), distance(rounded, expected), count


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="models with this in their name"
    )
    only = parser.parse_args().only
    models = wrong = all_norms = all_fused = 0
    for name, build, given in catalogue():
        if any(text in name for text in only):
            torch.manual_seed(0)
            plain = with_statistics(build())
            ours = tuner.torch.convert(copy.deepcopy(plain), fuse=True, force=True)
            inputs = [torch.randn(value) if isinstance(value, tuple) else value for value in given]
            expected, norms = run_plain(copy.deepcopy(plain), inputs)
            found, fused_norms = run_fused(ours, inputs)
            error = distance(found, expected)
            batch = [torch.randn(BATCH, *value[1:]) if isinstance(value, tuple) else value for value in given]
            training_error, pytorchs_error, trained_norms = check_training(plain, ours, batch)
            is_right = error <= TOLERANCE and training_error <= max(TRAINING_TOLERANCE, 3 * pytorchs_error)
            print(
                f"{name:34} error {error:7.1e}, fused {fused_norms:3} of {norms:3} norms; in training"
                f" {training_error:7.1e} (PyTorch {pytorchs_error:7.1e}), fused {trained_norms:3}"
                f"{'' if is_right else ', WRONG'}",
                flush=True,
            )
            models, wrong = models + 1, wrong + (not is_right)
            all_norms, all_fused = all_norms + norms, all_fused + fused_norms
    print(f"{models} models, {wrong} wrong, {all_fused} of {all_norms} norms fused")
    return int(not models or wrong > 0 or all_fused < MIN_SHARE * all_norms)


if __name__ == "__main__":
    sys.exit(main())
