"""Narrow versions of other people's models, from either importer to a load in a fresh process."""

import subprocess

import numpy as np
import pytest
import torch
import torchvision
import transformers
from harness import python_command
from torch import nn
from torchvision.models import convnext, efficientnet

from tvmops.bench import _networks as networks
from tvmops.relax import compile, from_exported_program, from_onnx
from tvmops.testing._arrays import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BACKBONE = {
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 16, 32],
    "depths": [1] * 4,
    "layer_type": "basic",
}
DECODER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 5,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}


def deformable_detr():
    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4], **BACKBONE)
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **DECODER)
    return networks._OneResult(transformers.DeformableDetrModel(config), "last_hidden_state")


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **BACKBONE)
    widths = {
        "encoder_in_channels": [16, 16, 32],
        "decoder_in_channels": [32] * 3,
        "encoder_hidden_dim": 32,
    }
    config = transformers.RTDetrConfig(backbone_config=backbone, **widths, **DECODER)
    return networks._OneResult(transformers.RTDetrModel(config), "last_hidden_state")


def mask2former():
    backbone = transformers.ResNetConfig(out_indices=[1, 2, 3, 4], **BACKBONE)
    widths = dict.fromkeys(
        (
            "feature_size",
            "mask_feature_size",
            "hidden_dim",
            "dim_feedforward",
            "encoder_feedforward_dim",
        ),
        32,
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=2, num_queries=5, **widths
    )
    model = transformers.Mask2FormerForUniversalSegmentation(config)
    return networks._OneResult(model, "masks_queries_logits")


MODELS = {
    "MobileNetV3": lambda: torchvision.models.mobilenet_v3_small(width_mult=0.25).features[:6],
    "EfficientNet": lambda: torchvision.models.EfficientNet(
        [
            efficientnet.MBConvConfig(1, 3, 1, 16, 16, 1),
            efficientnet.MBConvConfig(6, 5, 2, 16, 24, 2),
        ],
        0.0,
    ),
    "ConvNeXt": lambda: torchvision.models.ConvNeXt(
        [convnext.CNBlockConfig(40, 80, 1), convnext.CNBlockConfig(80, None, 1)], layer_scale=0.5
    ),
    "CenterNet": lambda: networks.centernet()[0],
    "InternImage": lambda: nn.Sequential(
        nn.Conv2d(3, 32, 8, 8), torchvision.ops.Permute([0, 2, 3, 1]), networks.PlainDCNv3(32)
    ),
    "Deformable DETR": deformable_detr,
    "RT-DETR": rt_detr,
    "Mask2Former": mask2former,
}


def compiled_from(way, model, x):
    with torch.no_grad():
        program = torch.export.export(model.eval(), (x,))
        if way == "torch":
            return compile(from_exported_program(program))
        return compile(from_onnx(torch.onnx.export(program, verbose=False).model_proto))


@pytest.mark.parametrize("way", ["onnx", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_from_import_to_a_fresh_process(name, way, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    torch.manual_seed(0)
    model, x = networks._calibrated(MODELS[name]()), torch.randn(1, 3, 64, 96)
    compiled = compiled_from(way, model, x)
    compiled.save(tmp_path / "model.so")
    compiled.profile(x)
    printed = capfd.readouterr()
    assert "grid_sample" not in printed.out and "Unknown pragma" not in printed.err
    np.save(tmp_path / "x.npy", x.numpy())
    code = """
        import numpy as np, tvmops.relax
        np.save("y.npy", np.from_dlpack(tvmops.relax.load("model.so")(np.load("x.npy"))))
    """
    done = subprocess.run(python_command(code), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert_close(np.load(tmp_path / "y.npy"), model(x).detach().numpy(), 1e-3)


@pytest.mark.parametrize("way", ["onnx", "torch"])
def test_pretrained_efficientnets_logits(way, monkeypatch):
    import timm

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    try:
        model = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"its weights cannot be had here: {error}")
    torch.manual_seed(0)
    x = nn.functional.interpolate(torch.randn(1, 3, 14, 14), (224, 224), mode="bilinear")
    assert_close(compiled_from(way, model, x)(x).numpy(), model(x).detach().numpy(), 1e-4)
