"""Races yafsdp against FSDP, DDP and compute alone, and checks that their losses agree.

On one machine:  python -m benchmarks.race
On a cluster:    torchrun --nnodes ... -m benchmarks.race
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
from dataclasses import replace

from benchmarks import network, report, settings
from benchmarks.launch import launch
from benchmarks.settings import Link, Race


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.race", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    settings.add_arguments(parser, contenders="yafsdp,yafsdp-collective,yafsdp@1GiB,yafsdp-blocks,peers")
    parser.add_argument("--ranks", type=settings.positive, help="default: 2")
    parser.add_argument("--links", type=settings.link_list, help="default: loopback,3gbit")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: GPUs if each rank has one"
    )
    parser.add_argument(
        "--cold",
        action="store_true",
        help="also time each first step in new processes, with empty caches and then with the ones that it left",
    )
    parser.add_argument("--only-cold", action="store_true", help="print those first steps, and race nothing")
    arguments = parser.parse_args(argv)
    race = replace(settings.from_arguments(arguments), device=arguments.device)

    if "LOCAL_WORLD_SIZE" in os.environ:
        if arguments.ranks or arguments.links or arguments.cold or arguments.only_cold:
            parser.error("--ranks, --links and --cold start their own processes; drop them under torchrun")
        from benchmarks.measure import run_under_torchrun

        results = run_under_torchrun(replace(race, links=(Link("the launcher's network"),)))
        if os.environ["RANK"] != "0":
            return
    elif arguments.only_cold:
        with network.one_host() as host:
            times = _first_steps(replace(race, network="loopback"), [host], arguments.ranks or 2, arguments.timeout)
        print(json.dumps(times, indent=2))
        return
    else:
        race = replace(race, links=arguments.links or settings.link_list("loopback,3gbit"))
        results = _run_here(race, arguments.ranks or 2, arguments.timeout, arguments.cold)
    report.publish(report.summarize(results), arguments.json)


def _run_here(race: Race, ranks: int, timeout: int, cold: bool) -> dict:
    with contextlib.ExitStack() as stack:
        hosts = []
        try:
            hosts.append(stack.enter_context(network.one_host()))
            race = replace(race, network="loopback")
            with network.limited_loopback(1e9, hosts[0]):
                pass
        except network.NetworkUnavailable as error:
            race = _without_limits(race, str(error))
        if _uses_gpus(race, ranks):
            race = _without_limits(race, "NCCL bypasses the loopback; --device cpu races on gloo")

        return launch(race, hosts, ranks, timeout) | (_first_steps(race, hosts, ranks, timeout) if cold else {})


def _first_steps(race: Race, hosts: list[network.Host], ranks: int, timeout: int) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, float]] = {}
    for name in race.contenders:
        with tempfile.TemporaryDirectory() as caches:
            for key in ("cold_first_step_seconds", "warm_first_step_seconds"):
                alone = launch(replace(race, contenders=[name], links=()), hosts, ranks, timeout, caches)
                times.setdefault(key, {})[name] = max(rank["first_step_seconds"] for rank in alone["samples"][name])
    return times


def _uses_gpus(race: Race, ranks: int) -> bool:
    if race.device != "auto":
        return race.device == "cuda"
    import torch

    return torch.cuda.device_count() >= ranks


def _without_limits(race: Race, reason: str) -> Race:
    if skipped := [link.name for link in race.links if link.bits_per_second]:
        print(f"Skipping {', '.join(skipped)}: {reason}\n", flush=True)
    if len(skipped) == len(race.links):
        sys.exit("no link is left to race on; add loopback to --links")
    return replace(race, links=tuple(link for link in race.links if not link.bits_per_second))


if __name__ == "__main__":
    main()
