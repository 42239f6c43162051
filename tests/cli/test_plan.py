import json
from dataclasses import replace

import pytest

from yafsdp_compile.cli import main
from yafsdp_compile.schedule.hardware import PROFILES, profile_text

WIDTH, MLP, LAYERS, VOCABULARY = 256, 512, 4, 512
PARAMETERS = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * MLP + 2 * WIDTH) + 2 * VOCABULARY * WIDTH + WIDTH
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": MLP,
    "vocab_size": VOCABULARY,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*flags, **config):
        (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **config}))
        assert main(["plan", str(tmp_path), *map(str, flags)]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def machine(tmp_path, **changes):
    path = tmp_path / "machine.json"
    path.write_text(profile_text(replace(PROFILES["a100-80gb"], **changes)))
    return path


def matrices_only(tmp_path):
    """Compute takes a second for each FLOP in a matrix product, and next to nothing else."""
    return machine(tmp_path, half_flops=1.0, attention_share=1e3, kernel_seconds=0.0)


def test_compute_is_the_textbook_count_with_the_head_and_the_recomputed_layer(plan, tmp_path):
    page = tmp_path / "plan.html"
    flags = "--seq-len", 64, "--batch-size", 2, "--checkpoint-layers", 1, "--hardware", matrices_only(tmp_path)
    facts = plan(*flags, "--json", "--html", page)
    block = 4 * WIDTH * WIDTH + 3 * WIDTH * MLP
    # Recomputation stops before a block's last product, whose result backward does not need.
    flops = 128 * (6 * (LAYERS * block + VOCABULARY * WIDTH) + 2 * (block - WIDTH * MLP))
    assert facts["compute_seconds"] == pytest.approx(flops, rel=1e-3)
    assert (facts["parameters"], facts["fits"], facts["simulation"]) == (PARAMETERS, True, True)
    assert facts["step_seconds"] >= facts["compute_seconds"]
    assert facts["peak_bytes"] > 16 * PARAMETERS / 8
    assert "Compiled block by block" in page.read_text()


def test_a_peak_is_planned_for_and_shown(plan, tmp_path):
    page = tmp_path / "plan.html"
    flags = "--seq-len", 4096, "--hardware", machine(tmp_path, host_bandwidth=1e6), "--peak-memory", "100MiB"
    printed = plan(*flags, "--html", page, vocab_size=16384)
    for words in ("a peak_memory of 100.0 MiB", "recomputes", "the loss is chunked"):
        assert words in printed and words in page.read_text()
    assert printed.count("<- chosen") == 1 and "Fits" in printed


@pytest.mark.slow
def test_offloaded_shards_cost_time_and_no_memory(plan):
    usual, offloaded = plan("--json"), plan("--json", "--offload")
    assert offloaded["resident_bytes"] == 0 < usual["resident_bytes"]
    assert offloaded["step_seconds"] > usual["step_seconds"]


@pytest.mark.slow
def test_both_modes_count_the_same_compute(plan, tmp_path):
    flags = "--seq-len", 64, "--hardware", matrices_only(tmp_path), "--json"
    blocks, whole = plan(*flags), plan(*flags, "--whole-graph")
    assert whole["compute_seconds"] == pytest.approx(blocks["compute_seconds"], rel=1e-3)
    assert "Traced as one graph, as by torch.compile(model)." in whole["notes"]


@pytest.mark.slow
@pytest.mark.extras
def test_a_model_from_transformers_costs_what_the_plain_one_does(plan):
    pytest.importorskip("transformers")
    flags = "--checkpoint-layers", 1, "--json"
    plain, theirs = plan(*flags), plan(*flags, model_type="mistral", sliding_window=None)
    assert (theirs["parameters"], theirs["eager_wait_seconds"]) == (PARAMETERS, 0)
    for key in ("compute_seconds", "peak_bytes", "bytes_sent"):
        assert theirs[key] == pytest.approx(plain[key], rel=0.05)


@pytest.mark.long
def test_what_is_advised_fits(plan, tmp_path):
    flags = "--seq-len", 4096, "--hardware", machine(tmp_path, memory_bytes=100 * 2**20)
    facts = plan(*flags, "--json")
    assert not facts["fits"] and facts["remedies"]
    for remedy in facts["remedies"]:
        again = plan(*flags, *remedy["flags"].split(), "--json")
        assert again["fits"] and all(again[key] == remedy[key] for key in ("step_seconds", "peak_bytes"))


@pytest.mark.long
@pytest.mark.extras
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_few_experts_need_no_padding_and_can_be_divided(plan, ranks):
    pytest.importorskip("transformers")
    printed = plan("--ranks", 64, "--seq-len", 128, "--expert-ranks", ranks, model_type="mixtral")
    assert "Fits: " in printed and "adding" not in printed and ("\ntokens " in printed) == (ranks > 1)


def test_replicas_are_advised_where_no_dimension_divides(plan):
    report = plan("--ranks", 248, "--seq-len", 128)
    assert "Padding makes the weights" in report and "divides well among 248 ranks" in report
    assert "For less padding, try --replicas " in report


@pytest.mark.slow
@pytest.mark.extras
def test_a_nested_config_is_planned_as_its_language_model(plan):
    pytest.importorskip("transformers")
    inner = {**CONFIG, "model_type": "gemma3_text"}
    nested, flat = plan("--json", model_type="gemma3", text_config=inner), plan("--json", **inner)
    for key in ("parameters", "step_seconds", "peak_bytes"):
        assert nested[key] == flat[key]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("lama3-70b", "Did you mean 'llama3-70b'"),
        ("llama2-7b --checkpoint-layers 33", "has 32 layers"),
        ("llama2-7b --replicas 3", "must divide --ranks 8"),
        ("llama2-7b --secondary-ranks 3", "must divide the 8 ranks"),
        ("llama2-7b --hardware v100", "Choose from"),
        ("llama2-7b --memory-budget lots", "such as '2GiB'"),
        ("llama2-7b --batch-size 65536 --seq-len 65536", "one rank's tokens"),
        ("llama2-7b --html no/such/folder/plan.html", "Cannot write"),
        ("llama2-7b --memory-budget 1MiB", "needs at least"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(capsys, flags, message):
    assert main(["plan", *flags.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_context_ranks_divide_the_compute_and_the_activations(plan, tmp_path):
    flags = "--seq-len", 8192, "--whole-graph", "--hardware", matrices_only(tmp_path), "--json"
    alone, shared = plan(*flags), plan(*flags, "--context-ranks", 8)
    assert shared["compute_seconds"] == pytest.approx(alone["compute_seconds"] / 8, rel=0.01)
    assert shared["tokens_per_second"] == pytest.approx(alone["tokens_per_second"], rel=0.01)
    assert alone["tokens_per_second"] == pytest.approx(8 * 8192 / alone["step_seconds"])
    assert shared["peak_bytes"] < alone["peak_bytes"] / 3 and shared["bytes_sent"] > alone["bytes_sent"]


def test_adapters_and_narrow_state_are_counted(plan):
    usual, narrow, lora = (plan("--json", *flags) for flags in ((), ("--optimizer-bytes", 2), ("--lora-rank", 8)))
    adapters = LAYERS * 8 * (4 * 2 * WIDTH + 3 * (WIDTH + MLP))
    assert usual["resident_bytes"] == 2 * narrow["resident_bytes"] == 12 * PARAMETERS / 8
    assert lora["resident_bytes"] == (4 * PARAMETERS + 12 * adapters) / 8
    assert lora["bytes_sent"] < usual["bytes_sent"] and lora["whole_graph"]
