"""Races flat, hybrid and secondary sharding on two simulated hosts, and counts the bytes between them.

The hosts are network namespaces of this machine, with 2 gloo ranks each under stock multi-node torchrun,
joined by a veth link of limited rate. Each contender is compared with the fastest FSDP of its own layout.
"""

from __future__ import annotations

import argparse
from dataclasses import replace

from benchmarks import network, report, settings
from benchmarks.launch import launch

HOSTS = RANKS_PER_HOST = 2
CONTENDERS = "yafsdp,fsdp2,yafsdp/hybrid,fsdp2/hybrid,yafsdp/secondary,fsdp2/secondary"
COLUMNS = [
    *report.TIMES,
    ("MiB across the link, both ways", report.figure("crossing_bytes", "{:.1f}", 1 / report.MIB)),
    ("Predicted", report.figure("predicted_crossing_bytes", "{:.1f}", 1 / report.MIB)),
    ("Wire, ms", report.figure("wire_seconds", "{:.0f}", 1000)),
]


def predicted_crossing_bytes(entry: settings.Entry, race: settings.Race) -> int | None:
    """What `explain` expects to cross the link in a step, both ways together, without packet headers.

    It covers the default transport and passes, and a step of one microbatch.
    """
    import torch

    from benchmarks import workloads
    from yafsdp_compile import explain
    from yafsdp_compile.schedule.hardware import PROFILES

    workload = workloads.workload(race.workload, race.layers, race.tokens)
    if entry.system != "yafsdp" or workload.microbatches > 1:
        return None

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.build(entry.name)

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return workload.loss(self.model, tokens)

    # This profile has one price for all links, so telling it where a host ends leaves the plan as it ran.
    hardware = replace(PROFILES["cpu"], ranks_per_host=RANKS_PER_HOST)
    plan = explain(
        Step(),
        workload.batches(0, 0, torch.device("cpu"))[0],
        world_size=HOSTS * RANKS_PER_HOST,
        replicas=HOSTS if entry.layout == "hybrid" else 1,
        secondary_ranks=RANKS_PER_HOST if entry.layout == "secondary" else None,
        options={"hardware": hardware, "memory_budget": entry.budget, "inductor": race.inductor},
    )
    return plan.timeline.bytes_between_hosts * HOSTS * RANKS_PER_HOST


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hosts", description=__doc__)
    settings.add_arguments(parser, contenders=CONTENDERS)
    parser.add_argument("--link", type=settings.link_list, default="1gbit", help="each way (default: 1gbit)")
    arguments = parser.parse_args(argv)
    if len(arguments.link) != 1 or not arguments.link[0].bits_per_second:
        parser.error("--link takes one rate, such as 1gbit")
    race = replace(settings.from_arguments(arguments), device="cpu", links=arguments.link, network="veth")
    try:
        with network.two_hosts(race.links[0].bits_per_second) as hosts:
            summary = report.summarize(launch(race, hosts, RANKS_PER_HOST, arguments.timeout))
    except network.NetworkUnavailable as error:
        raise SystemExit(f"two hosts need root or user namespaces: {error}") from None
    for row in summary["links"][race.links[0].name]:
        row["predicted_crossing_bytes"] = predicted_crossing_bytes(settings.Entry.parse(row["contender"]), race)
    print("Simulated hosts: two network namespaces of one machine.\n")
    report.publish(summary, arguments.json, COLUMNS)


if __name__ == "__main__":
    main()
