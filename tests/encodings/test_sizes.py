"""The shares of bf16's bytes that docs/quantized.md gives."""

import pytest
import torch
from torch import nn

from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.sharding.placements import choose_forms

float8, quantization = pytest.importorskip("torchao.float8"), pytest.importorskip("torchao.quantization")
bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.extras


def linear():
    return nn.Linear(4096, 4096, bias=False, device="meta", dtype=torch.bfloat16)


def gathered_in_float8():
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    return float8.convert_to_float8_training(linear(), config=config)


def nf4():
    layer = linear()
    layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach()), requires_grad=False)
    return layer


def int8():
    quantization.quantize_(layer := linear(), quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    return layer


def four_bits(nested):
    return lambda: bnb.nn.Linear4bit(4096, 4096, False, compress_statistics=nested, device="meta")


@pytest.mark.parametrize(
    ("build", "share"),
    [(gathered_in_float8, 0.5), (nf4, 0.258), (four_bits(True), 0.258), (four_bits(False), 0.281), (int8, 0.501)],
)
def test_gathered_bytes(build, share):
    layer, precision = build(), Precision(torch.bfloat16)
    (form,) = choose_forms(layer, {"weight": layer.weight}, 8, precision, None, None).values()
    layout = form.layout(precision, form.encoding.plain(layer.weight), 8, "")
    assert round(layout.nbytes / (2 * 4096**2), 3) == share
