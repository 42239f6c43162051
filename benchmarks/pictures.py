"""Times a small Qwen3-VL on 2 CPU ranks: steps in which both have a picture, and steps in which only one has.

python -m benchmarks.pictures
"""

from __future__ import annotations

import statistics
import time

import torch
import torch.distributed as dist
import transformers

from yafsdp_compile.testing import run_ranks

PICTURE, SIDE, TOKENS = 999, 16, 256
# The two kinds take turns, as do the ranks that go without. The first steps compile.
WARM_UP, STEPS = 8, 24


def _build() -> torch.nn.Module:
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    text = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "head_dim": 64}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "rope_parameters": rotary, "use_cache": False}
    tower = {"depth": 6, "hidden_size": 192, "intermediate_size": 704, "num_heads": 4, "out_hidden_size": 512}
    tower |= {"patch_size": 4, "temporal_patch_size": 1, "deepstack_visual_indexes": [1, 2, 3]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, image_token_id=PICTURE)
    return transformers.Qwen3VLForConditionalGeneration(config)


def _batch(has_picture: bool) -> dict[str, torch.Tensor]:
    ids = torch.randint(PICTURE, (1, TOKENS))
    ids[:, 1 : 1 + SIDE**2 // 4 * has_picture] = PICTURE
    picture = {"pixel_values": torch.randn(SIDE**2, 48), "image_grid_thw": torch.tensor([[1, SIDE, SIDE]])}
    return {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == PICTURE).int(),
        **(picture if has_picture else {}),
    }


def _measure() -> list[float]:
    model, times = torch.compile(_build(), backend="yafsdp"), ([], [])
    for step in range(WARM_UP + STEPS):
        batch = _batch(step % 4 != 1 + 2 * dist.get_rank())
        dist.barrier()
        start = time.perf_counter()
        model(**batch).loss.backward()
        dist.barrier()
        if step >= WARM_UP:
            times[step % 2].append(time.perf_counter() - start)
        model.zero_grad()
    return [*map(statistics.median, times)]


def main() -> None:
    both, one = run_ranks(_measure, 2, timeout=900)[0]
    print(
        f"Both ranks have a picture: {both * 1e3:.0f} ms. One has: {one * 1e3:.0f} ms, or {one / both:.2f} times that."
    )


if __name__ == "__main__":
    main()
