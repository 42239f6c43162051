"""Groups weights into buckets, and a graph's accesses into stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from yafsdp_compile.schedule.layout import Layout, align
from yafsdp_compile.schedule.planning.types import Access, Bucket, Stage


def find_pool(weights: Sequence[Layout], used: Sequence[int], capacity: int, small: int) -> tuple[int, ...]:
    """Fills `capacity` bytes with vectors, then with matrices of at most `small` bytes, smallest first.

    Equal weights go in together or not at all.
    """
    classes: dict[tuple[bool, int], list[int]] = {}
    for index in used:
        weight = weights[index]
        if len(weight.shape) < 2 or (weight.nbytes <= small and not weight.looked_up):
            classes.setdefault((len(weight.shape) >= 2, align(weight.nbytes)), []).append(index)
    pool: list[int] = []
    for (_, nbytes), members in sorted(classes.items()):
        if nbytes * len(members) <= capacity:
            capacity -= nbytes * len(members)
            pool += members
    return tuple(sorted(pool))


def find_buckets(
    weights: Sequence[Layout], accesses: Sequence[Access], bucket_bytes: int | None, pool_bytes: int
) -> tuple[Bucket, ...]:
    """Cuts the weights, in the order of their first use, into buckets of at most `bucket_bytes`, or into one."""
    used = list(dict.fromkeys(index for access in accesses for index in (*access.reads, *access.gradients)))
    trained = {index for access in accesses for index in access.gradients}
    read_again = {index for access in accesses if access.backward for index in access.reads}

    def bucket(members: Sequence[int], pool: bool = False) -> Bucket:
        with_gradient = tuple(index for index in members if index in trained)
        nbytes = sum(align(weights[index].nbytes) for index in members)
        gradient_nbytes = sum(align(weights[index].gradient_nbytes) for index in with_gradient)
        return Bucket(tuple(members), with_gradient, nbytes, gradient_nbytes, pool)

    if bucket_bytes is None:
        return (bucket(used),) if used else ()
    pool = find_pool(weights, used, pool_bytes, small=min(pool_bytes, bucket_bytes) // 32)
    pooled = set(pool)
    runs: list[list[int]] = []
    filled = 0
    for index in used:
        if index in pooled:
            continue
        nbytes = weights[index].nbytes
        # A weight that backward never reads, such as an embedding, should not ride along a second time.
        alike = bool(runs) and (index in read_again) == (runs[-1][0] in read_again)
        if not alike or filled + nbytes > bucket_bytes:
            runs.append([])
            filled = 0
        runs[-1].append(index)
        filled += nbytes
    return (*([bucket(pool, pool=True)] if pool else []), *map(bucket, runs))


def find_stages(buckets: Sequence[Bucket], accesses: Sequence[Access]) -> tuple[Stage, ...]:
    """Merges neighbouring accesses of the same buckets.

    Whether a layer computes its weight's or its input's gradient first can depend on batch shapes.
    Both fall in one stage, so ranks with different batches still get the same stages.
    """
    bucket_of = {index: number for number, bucket in enumerate(buckets) for index in bucket.weights}
    missing = [len(bucket.trained) for bucket in buckets]
    stages: list[Stage] = []
    for backward in (False, True):
        part = [access for access in accesses if access.backward == backward]
        pools = sorted({bucket_of[i] for access in part for i in access.reads if buckets[bucket_of[i]].pool})
        if pools:
            stages.append(Stage(backward, reads=tuple(pools), first=-1, last=-1))
        previous: set[int] = set()
        for access in part:
            reads = {bucket_of[index] for index in access.reads} - set(pools)
            completed = set()
            for index in access.gradients:
                missing[bucket_of[index]] -= 1
                if missing[bucket_of[index]] == 0 and not buckets[bucket_of[index]].pool:
                    completed.add(bucket_of[index])
            touched = reads | completed
            if touched and touched != previous:
                stages.append(Stage(backward, first=access.first))
                previous = touched
            if previous:
                stage = stages[-1]
                stages[-1] = replace(
                    stage,
                    reads=tuple(sorted({*stage.reads, *reads})),
                    gradients=tuple(sorted({*stage.gradients, *completed})),
                    work=stage.work + access.work,
                    last=access.last if touched else stage.last,
                    exchanged=stage.exchanged + access.exchanged,
                )
        pools = [number for number, bucket in enumerate(buckets) if bucket.pool and bucket.trained]
        if backward and pools:
            end = part[-1].last + 1
            stages.append(Stage(backward, gradients=tuple(pools), first=end, last=end - 1))
    return tuple(stages)


def lend_room(buckets: Sequence[Bucket], stages: Sequence[Stage], large: float) -> tuple[Stage, ...]:
    """Writes the gradient of a bucket above `large` bytes in a stage of its own, so it may take the weights' room."""
    result = []
    for stage in stages:
        if any(buckets[number].nbytes > large for number in {*stage.reads} & {*stage.gradients}):
            result.append(replace(stage, gradients=(), work=stage.work / 2, exchanged=0))
            stage = replace(stage, reads=(), work=stage.work / 2, first=stage.last + 1)
        result.append(stage)
    return tuple(result)
