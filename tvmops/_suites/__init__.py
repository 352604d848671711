"""The suites that the benchmark times and the tuner tunes."""

from tvmops._suites import deformable

SUITES = {suite.name: suite for suite in (deformable.SUITE,)}
