"""What a caller may ask of the retries."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple


class JitterFlags(NamedTuple):
    """The arguments of `fastchol.cholesky_jittered`."""

    jitter: float = 1e-6
    tries: int = 3
    relative: bool = False

    def sizes(self) -> list[float]:
        """What each retry adds to the diagonal, before any multiplication by its mean."""
        return list(accumulate([self.jitter, *[10.0] * self.tries], mul))[:-1]
