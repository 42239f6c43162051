"""Tiny models of many kinds, with their data, for `benchmarks.architectures`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yafsdp_compile.llama import Llama, LlamaShape

VOCABULARY, WIDTH, CLASSES = 97, 32, 5


@dataclass(frozen=True)
class Recipe:
    """What a user adds before `torch.compile` when the one-liner stops."""

    text: str
    apply: Callable[[Any], object]


@dataclass(frozen=True)
class Architecture:
    """`loss` draws a batch from torch's global generator and calls the model on it."""

    kind: str
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module], Tensor]
    recipe: Recipe | None = None


def hugging_face(name: str, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        model_class = getattr(transformers, name)
        config = model_class.config_class(**sizes)
        parts = [config, *(getattr(config, part) for part in config.sub_configs)]
        # Inductor draws other random numbers than eager code. LayerDrop stays: it decides which weights are read.
        for part in filter(None, parts):
            for key, value in vars(part).items():
                if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
                    setattr(part, key, 0.0)
        return model_class(config).train()

    return build


class Recurrent(nn.Module):
    def __init__(self, cell: nn.RNNBase, embed: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if embed else nn.Identity()
        self.cell = cell
        self.head = nn.Linear(WIDTH * (1 + cell.bidirectional), CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.cell(self.embedding(x))
        return self.head(states[:, -1])


class BagOfWords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(VOCABULARY, WIDTH)
        self.cross = nn.Bilinear(WIDTH, WIDTH, CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        return self.cross(self.bag(words[:, :4]), self.bag(words[:, 4:]))


def autoencoder() -> nn.Module:
    return nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1)),
        nn.GroupNorm(2, 8),
        nn.PReLU(),
        nn.ConvTranspose2d(8, 3, 4, 2, 1),
    ).to(memory_format=torch.channels_last)


def tokens(rows: int = 2, length: int = 8) -> Tensor:
    return torch.randint(3, VOCABULARY - 1, (rows, length))


def images() -> Tensor:
    return torch.randn(4, 3, 16, 16)


def classes(rows: int) -> Tensor:
    return torch.randint(CLASSES, (rows,))


def language_loss(model: nn.Module, rows: int = 2, length: int = 8) -> Tensor:
    x = tokens(rows, length)
    return model(input_ids=x, labels=x).loss


def routed_loss(model: nn.Module) -> Tensor:
    # So few tokens leave some experts idle, and other ones on each rank.
    return language_loss(model, rows=1, length=4)


def padded_loss(model: nn.Module) -> Tensor:
    mask = torch.arange(8) < torch.randint(4, 9, (2, 1))
    return model(input_ids=tokens(), attention_mask=mask.long(), labels=tokens()).loss


def image_loss(model: nn.Module) -> Tensor:
    return model(pixel_values=images(), labels=classes(4)).loss


def masked_speech_loss(model: nn.Module) -> Tensor:
    # The model would draw its mask from numpy, which Dynamo replaces with torch's generator.
    frames = model(input_values=torch.randn(2, 100), mask_time_indices=torch.rand(2, 11) < 0.3).last_hidden_state
    return F.mse_loss(frames, torch.randn_like(frames))


_BLOCKS = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_BLOCKS, **_WORDS, "num_key_value_heads": 2}
_EXPERTS = {**_DECODER, "num_local_experts": 8, "num_experts_per_tok": 2, "output_router_logits": True}
_PATCHES = {**_BLOCKS, "image_size": 16, "patch_size": 4}
_T5 = {**_WORDS, "d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_heads": 4, "decoder_start_token_id": 0}
_SEQ2SEQ = {
    **_WORDS,
    "d_model": WIDTH,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
    },
}

ARCHITECTURES = {
    "demo": Architecture(
        "decoder in plain torch",
        lambda: Llama(LlamaShape(WIDTH, layers=2, heads=4, mlp=48, vocabulary=VOCABULARY)),
        lambda model: model(tokens(), tokens()),
    ),
    "llama": Architecture("decoder, grouped queries", hugging_face("LlamaForCausalLM", **_DECODER), language_loss),
    "gpt2": Architecture(
        "decoder, tied head",
        hugging_face("GPT2LMHeadModel", **_WORDS, n_embd=WIDTH, n_layer=2, n_head=4, n_positions=16),
        language_loss,
    ),
    "gemma2": Architecture(
        "decoder, sliding window",
        hugging_face("Gemma2ForCausalLM", **_DECODER, head_dim=8, sliding_window=4),
        padded_loss,
    ),
    "bert": Architecture("encoder", hugging_face("BertForMaskedLM", **_BLOCKS, **_WORDS), padded_loss),
    "albert": Architecture(
        "encoder, one layer reused",
        hugging_face("AlbertForMaskedLM", **_BLOCKS, **_WORDS, embedding_size=16),
        padded_loss,
    ),
    "t5": Architecture("encoder-decoder", hugging_face("T5ForConditionalGeneration", **_T5, num_layers=1), padded_loss),
    "bart": Architecture("encoder-decoder", hugging_face("BartForConditionalGeneration", **_SEQ2SEQ), padded_loss),
    "mixtral": Architecture("mixture of experts", hugging_face("MixtralForCausalLM", **_EXPERTS), routed_loss),
    "mixtral-loop": Architecture(
        "mixture of experts, eager loop",
        hugging_face("MixtralForCausalLM", **_EXPERTS, experts_implementation="eager"),
        routed_loss,
    ),
    "mamba": Architecture(
        "state space",
        hugging_face("MambaForCausalLM", **_WORDS, hidden_size=WIDTH, state_size=4, num_hidden_layers=2),
        routed_loss,
    ),
    "resnet": Architecture(
        "convolutions, BatchNorm",
        hugging_face(
            "ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=CLASSES
        ),
        image_loss,
    ),
    "vit": Architecture(
        "vision transformer", hugging_face("ViTForImageClassification", **_PATCHES, num_labels=CLASSES), image_loss
    ),
    "clip": Architecture(
        "two towers, scalar parameter",
        hugging_face(
            "CLIPModel",
            text_config={**_BLOCKS, **_WORDS, "num_hidden_layers": 1},
            vision_config={**_PATCHES, "num_hidden_layers": 1},
            projection_dim=16,
        ),
        lambda model: model(input_ids=tokens(4), pixel_values=images(), return_loss=True).loss,
    ),
    "whisper": Architecture(
        "speech to text",
        hugging_face("WhisperForConditionalGeneration", **_SEQ2SEQ, num_mel_bins=8, max_source_positions=10),
        lambda model: model(input_features=torch.randn(2, 8, 20), labels=tokens()).loss,
    ),
    "wav2vec2": Architecture(
        "speech, LayerDrop",
        hugging_face(
            "Wav2Vec2Model",
            **_BLOCKS,
            **_WORDS,
            conv_dim=(8, 8),
            conv_stride=(4, 2),
            conv_kernel=(8, 3),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
            layerdrop=0.5,
        ),
        masked_speech_loss,
    ),
    "transformer": Architecture(
        "nn.Transformer",
        lambda: nn.Transformer(WIDTH, 4, 1, 1, 48, dropout=0.0, batch_first=True),
        lambda model: F.mse_loss(model(torch.randn(2, 8, WIDTH), torch.randn(2, 5, WIDTH)), torch.randn(2, 5, WIDTH)),
    ),
    "lstm": Architecture(
        "nn.LSTM after an embedding",
        lambda: Recurrent(nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True), embed=True),
        lambda model: F.cross_entropy(model(tokens()), classes(2)),
    ),
    "gru": Architecture(
        "nn.GRU as the first layer",
        lambda: Recurrent(nn.GRU(WIDTH, WIDTH, batch_first=True), embed=False),
        lambda model: F.cross_entropy(model(torch.randn(2, 8, WIDTH)), classes(2)),
    ),
    "autoencoder": Architecture(
        "spectral norm, channels last", autoencoder, lambda model: F.mse_loss(model(x := images()), x)
    ),
    "bag": Architecture(
        "nn.EmbeddingBag, nn.Bilinear", BagOfWords, lambda model: F.cross_entropy(model(tokens()), classes(2))
    ),
}
