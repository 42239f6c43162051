from dataclasses import asdict, replace

from yafsdp_compile.cli.jobs import Job
from yafsdp_compile.cli.remedies import Outcome, find_remedies

LAYERS, LIMIT = 40, 1000


def memory(job):
    """Shards of 8000 in all, an arena of 50, and 20 for each layer that keeps 2048 tokens."""
    shards, arena = 8000 * job.replicas // job.ranks, job.memory_budget or 50
    activations = 20 * (LAYERS - job.checkpoint_layers + 1) * job.batch_size * job.seq_len // 2048
    return Outcome(job, 1.0, shards + arena + activations, shards, arena)


def changes(job, simulate=memory):
    remedies = find_remedies(simulate(job), LAYERS, LIMIT, simulate)
    assert all(simulate(remedy.job).peak_bytes <= LIMIT for remedy in remedies)
    return [dict(asdict(remedy.job).items() - asdict(job).items()) for remedy in remedies]


def test_each_change_that_is_enough_alone_is_offered_at_its_mildest():
    # 500 + 50 + 820, so 370 must go.
    assert changes(Job(16, 2048)) == [{"checkpoint_layers": 19}, {"ranks": 64}, {"seq_len": 1024}]


def test_the_batch_shrinks_before_the_sequence():
    assert {"batch_size": 1} in changes(Job(256, 2048, batch_size=4))


def test_settings_that_spend_memory_are_questioned():
    assert changes(Job(256, 2048, memory_budget=2000)) == [{"memory_budget": None}]
    assert {"replicas": 1} in changes(Job(256, 2048, replicas=32))


def test_changes_are_combined_when_none_is_enough():
    assert changes(Job(2, 4096)) == [{"ranks": 16, "checkpoint_layers": 30}]


def experts(job):
    """Shards of 4000 that only 8 ranks can share, and an arena that grows with the padding."""
    each = job.ranks // job.replicas
    shards, arena = 4000 // min(each, 8), 10 * max(each, 8)
    activations = 20 * (LAYERS - job.checkpoint_layers + 1) * job.seq_len // 2048
    unpadded = replace(job, replicas=job.ranks // 8) if each > 8 else None
    return Outcome(job, 1.0, shards + arena + activations, shards, arena, unpadded)


def test_replicas_are_offered_against_padding_alone_or_combined():
    assert changes(Job(64, 1024), experts) == [{"replicas": 8}]
    assert changes(Job(256, 2048), experts) == [{"replicas": 32, "checkpoint_layers": 20}]


def test_nothing_is_offered_when_the_arena_alone_is_too_large():
    def too_large(job):
        return memory(replace(job, memory_budget=2 * LIMIT))

    assert changes(Job(16, 2048), lambda job: replace(too_large(job), job=job)) == []
