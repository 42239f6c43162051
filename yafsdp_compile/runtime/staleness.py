"""Finds gathered weights whose shards the user's code has changed since."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from yafsdp_compile.runtime.device import Reading
from yafsdp_compile.runtime.findings import Findings
from yafsdp_compile.runtime.gathers import Gathering
from yafsdp_compile.schedule.calls import Call, Range


def find_stale(
    parts: Iterable[Range], weights: Mapping[Range, Gathering], call: Call, findings: Findings, may_wait: bool
) -> list[Range]:
    """If only the device knows, and the host may not wait, a change becomes an error before the optimizer steps."""
    stale, flags = [], {}
    interludes = call.binding.keys[0].runtime.conductor.effects.interludes
    for part in filter(weights.__contains__, parts):
        if weights[part].interludes == interludes and not call.in_backward:
            continue
        if weights[part].is_outdated():
            stale.append(part)
        elif call.in_backward or (differs := weights[part].differs()) is False:
            continue
        elif differs is True:
            stale.append(part)
        elif may_wait:
            flags[part] = differs
        else:
            findings.suspect_stale(part.keys, differs)
    if flags:
        answers = Reading(call.binding.keys[0].runtime.groups.runner, list(flags.values())).values()
        stale += [part for part, differs in zip(flags, answers) if differs]
    return stale
