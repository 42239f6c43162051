import copy
import json
import pickle
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.passes.models import Chain, Function, pinned
from tests.report.models import Broken
from yafsdp_compile import ShardingError, explain
from yafsdp_compile.passes import ScheduleError

QUICK = {"inductor": False}
X = torch.ones(4, 8)
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


class Stateful(nn.Module):
    """Changes all that a forward can change, and needs real values between its graphs."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls = nn.Linear(8, 8), nn.BatchNorm1d(8), []

    def forward(self, x):
        x = self.norm(self.linear(x.add_(1)))
        self.calls.append(random.random() + numpy.random.rand())
        return nn.functional.dropout(x[x[:, 0] > 0])


def generator_states():
    return random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()


def test_the_model_the_inputs_and_the_generators_stay_as_they_were():
    model, x = Stateful(), torch.randn(4, 8)
    before, x_before = copy.deepcopy(model), x.clone()
    parameters, generators = list(model.parameters()), generator_states()
    report = explain(model, x, options=QUICK)
    assert report.parameters == 8 * 8 + 3 * 8
    torch.testing.assert_close((model.state_dict(), x), (before.state_dict(), x_before), rtol=0, atol=0)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [(type(m), vars(m).keys()) for m in before.modules()]
    assert all(now is then and now.grad is None for now, then in zip(model.parameters(), parameters))
    assert not model.calls and not dist.is_initialized()
    assert generators == generator_states()


def test_code_that_was_compiled_before_stays_compiled():
    graphs = []
    model = Chain("a")
    compiled = torch.compile(model, backend=lambda module, inputs: graphs.append(module) or module)
    compiled(X)
    explain(model, X, options=QUICK)
    compiled(X)
    torch.compiler.reset()
    assert len(graphs) == 1


def test_a_meta_model_gets_the_report_of_a_real_one():
    real, meta = (explain(Chain().to(device), X.to(device), options=QUICK) for device in ("cpu", "meta"))
    assert (str(meta), meta.to_json()) == (str(real), real.to_json())


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        # Three gathers and three reduces, each of 256 bytes less the rank's own part.
        ({"world_size": 4}, 6 * 256 * 3 / 4),
        ({"world_size": 2, **BF16}, 6 * 128 / 2),
        ({"world_size": 2, **BF16, "wire_dtype": torch.float32}, (3 * 128 + 3 * 256) / 2),
        # Each shard of a gradient is also summed over the replicas.
        ({"world_size": 4, "replicas": 2}, 6 * 256 / 2 + 3 * 128),
    ],
)
def test_bytes_sent_are_those_of_a_count_by_hand(settings, sent):
    options = {**QUICK, "passes": pinned(bucket_bytes=1, keep=True), "memory_budget": 4096}
    facts = json.loads(explain(Chain("abc"), X, options=options, **settings).to_json())
    assert (facts["bytes_sent"], facts["world_size"], facts["simulation"]) == (sent, settings["world_size"], True)
    uses = [(use["label"], use["forward_gathers"], use["kept"], use["reduces"]) for use in facts["buckets"]]
    assert uses == [("a", 1, 0, 1), ("b", 1, 1, 1), ("c", 1, 1, 1)]


def test_a_graph_break_is_listed_once_with_its_line_and_cost():
    report = explain(Broken(), X, world_size=64, options=QUICK)
    (found,) = json.loads(report.to_json())["graph_breaks"]
    file, _, line = found["place"].rpartition(":")
    with open(file) as source:
        assert "graph_break()" in source.readlines()[int(line) - 1]
    assert 0 < found["wait_seconds"] <= report.timeline.exposed_seconds
    assert f"Graph break at models.py:{line}" in str(report)


def test_there_is_no_total_if_code_runs_outside_graphs():
    report = explain(Broken(), X, world_size=64, options=QUICK)
    assert "No total" in str(report) and "Peak" not in str(report) and not json.loads(report.to_json())["is_complete"]


def test_a_refusal_for_memory_names_the_operator():
    model = Function(lambda m, x: torch.cdist(y := x @ m.w, y).sum(), w=(8, 8))
    with pytest.raises(
        Exception, match=r"largest result is that of \w*dist\w* at .*test_explaining.py:\d+: \[999, 999\]"
    ):
        explain(model, torch.zeros(999, 8), options={**QUICK, "peak_memory": 1})


def test_a_branch_on_values_of_a_meta_model_is_a_noted_guess():
    model = Function(lambda m, x: x @ m.w if x.sum() > 0 else x @ m.v, w=(8, 8), v=(8, 8)).to("meta")
    report = explain(model, X, options=QUICK)
    assert [each.reason for each in report.breaks] == ["Data-dependent branching"]
    assert "taken to be zero" in str(report)


def test_compiled_blocks_share_a_graph_and_the_rest_is_read_eagerly():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), Chain("w"), Chain("w"))
    for block in model[1:]:
        block.compile(backend="yafsdp")
    report = explain(model, X, options=QUICK)
    assert [(region.eager, region.graphs.weights[0].name) for region in report.regions] == [
        (True, "0.weight"),
        (False, "1.w"),
        (False, "2.w"),
    ]
    assert "Read outside any graph" in str(report)
    assert '"calls":2' in report.to_html()


def test_torchs_own_modules_are_traced_as_torch_compile_traces_them():
    def eager(model):
        return [region.eager for region in explain(model, X, options=QUICK).regions]

    first, second = (nn.Linear(8, 8, bias=False) for _ in range(2))
    assert eager(nn.Sequential(first, second)) == [False]
    assert eager(torch.compile(nn.Sequential(first, second), backend="yafsdp")) == [False]
    assert eager(nn.Sequential(first, torch.compile(second, backend="yafsdp"))) == [True, False]


def test_an_error_of_the_pipeline_comes_as_itself():
    with pytest.raises(ScheduleError, match="a marker is left"):
        explain(Chain("a"), X, options={**QUICK, "passes": []})
    with pytest.raises(ValueError, match="needs at least"):
        explain(Chain("a"), X, options={**QUICK, "memory_budget": 1})


@pytest.mark.parametrize(
    ("model", "args", "settings", "error", "message"),
    [
        (torch.sin, [X], {}, TypeError, "takes an nn.Module"),
        (Chain(), [X], {"world_size": 1}, ValueError, "2 or more"),
        (Chain(), [X], {"world_size": 2.0}, ValueError, "positive whole number"),
        (Chain(), [X], {"world_size": 8, "replicas": 3}, ValueError, "does not divide"),
        (Chain(), [X], {"world_size": 8, "secondary_ranks": 3}, ValueError, "does not divide"),
        (Chain(), [X], {"options": {"hardware": "a101"}}, ValueError, "a100-80gb"),
        (Chain(), [X], {"device": "gpu"}, ValueError, "device must be"),
        (Chain(), [], {"world_size": 8}, TypeError, "Pass example inputs"),
        (Chain(), [], {}, ShardingError, "Pass example inputs"),
        (nn.LazyLinear(3), [X], {}, ShardingError, "no shape yet"),
        (nn.Tanh(), [X], {"options": QUICK}, ShardingError, "reads no parameter"),
    ],
)
def test_bad_input_gets_its_remedy(model, args, settings, error, message):
    with pytest.raises(error, match=message):
        explain(model, *args, **settings)


@pytest.mark.extras
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), "meta"])
def test_a_checkpointed_transformers_model_with_ties(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.device(device):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, vocab_size=64, tie_word_embeddings=True)
        )
        tokens = torch.zeros(1, 8, dtype=torch.long)
    model.gradient_checkpointing_enable()
    report = explain(model, input_ids=tokens, labels=tokens, use_cache=False, options=QUICK)
    reduced = [name for use in report.buckets if use.reduces for name in use.weights]
    assert set(reduced) == {name for name, _ in model.named_parameters()}
