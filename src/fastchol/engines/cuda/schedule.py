"""The order in which the dataflow kernel's tickets name one matrix's tiles."""

Tile = tuple[int, int]


def tile_order(tiles: int, band: int, lookahead: bool) -> list[Tile]:
    """Every (row, column) of the lower triangle, each after the tiles that it reads.

    Columns are taken `band` at a time and row by row, so that tiles which run together share their row's operands in
    L2. With `lookahead`, a band's diagonal part comes as soon as its rows are complete, ahead of the rest of the band
    before, which then hides its pivot chain.
    """

    def part(left: int, top: int, bottom: int) -> list[Tile]:
        rows = range(top, min(bottom, tiles))
        return [(row, column) for row in rows for column in range(left, min(left + band, row + 1))]

    order = part(0, 0, band)
    for left in range(0, tiles, band):
        right = left + band
        near, corner, far = part(left, right, right + band), part(right, right, right + band), part(left, right + band, tiles)
        order += near + corner + far if lookahead else near + far + corner
    return order
