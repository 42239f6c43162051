"""Puts the cases of one test into the tiers that pyproject.toml describes."""

import pytest


def tiered(cases, quick=(), long=(), slow=(), rest="sweep"):
    """Arguments for `parametrize`. The cases that no list has get the mark `rest`."""
    cases = list(cases)
    assert all(case in cases for case in (*quick, *long, *slow)), "A list names a case that the test does not have."

    def marks(case):
        name = "long" if case in long else "slow" if case in slow else rest
        return [] if case in quick else [getattr(pytest.mark, name)]

    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=marks(case)) for case in cases]
