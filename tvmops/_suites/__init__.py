"""The suites that the benchmark times and the tuner tunes.

A packed check reads them too, so they import TVM and the peers only inside functions.
"""

from tvmops._suites import deformable

SUITES = {suite.name: suite for suite in (deformable.SUITE,)}
