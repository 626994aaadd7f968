"""What a caller may ask of the retries."""

from typing import NamedTuple


class JitterFlags(NamedTuple):
    """The arguments of `fastchol.cholesky_jittered`."""

    jitter: float = 1e-6
    tries: int = 3
    relative: bool = False

    def sizes(self) -> list[float]:
        """What each retry adds to the diagonal, before any multiplication by its mean."""
        return [self.jitter * 10.0**retry for retry in range(self.tries)]
