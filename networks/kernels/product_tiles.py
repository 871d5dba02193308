"""Which matmuls run in triton_product.py, and in what tiles. These were the fastest on an H200.

A *narrow* layer has too few outputs to give every multiprocessor a program, so its tiles keep more reads in flight.
"""

import math

from .launch import Tile

_NARROW, _WIDE = 6144, 16384
# Each table is keyed by the most rows, and gives the tiles of a narrow layer, a wider one and any still wider.
Table = dict[float, tuple[Tile | None, ...]]
SIXTEEN_BITS: Table = {
    16: (Tile(16, 64, 128, 4, 9), Tile(16, 64, 128, 4, 3)),
    32: (Tile(32, 64, 128, 4, 9), Tile(32, 64, 128, 4, 4)),
    math.inf: (None,),
}
LARGEST = Tile(128, 128, 128, 4, 3)
FP8: Table = {
    32: (Tile(32, 64, 256, 4, 9), Tile(32, 64, 128, 4, 5)),
    128: (Tile(64, 64, 256, 4, 6), None),
    256: (Tile(128, 64, 256, 4, 4), None),
    math.inf: (None,),
}
INT8: Table = FP8 | {math.inf: (Tile(128, 64, 128, 4, 3), LARGEST)}
INT4: Table = {  # Without a tile, the weights are expanded to int8 first.
    32: (Tile(32, 64, 512, 4, 3, parts=4), Tile(32, 64, 512, 4, 3), Tile(32, 128, 256, 4, 4)),
    128: (Tile(64, 64, 256, 4, 9), Tile(128, 128, 256, 8, 4)),
    math.inf: (None,),
}
LORA_DOWN = Tile(16, 64, 128, 4, 8)
# For quantised experts, by the mean rows of an expert.
EXPERTS = {32: Tile(32, 128, 128, 4, 3), math.inf: LARGEST}
INT4_EXPERTS = {32: Tile(32, 128, 256, 4, 3), math.inf: Tile(128, 128, 256, 4, 2)}


def tile_for(table: Table, rows: int, outputs: int) -> Tile | None:
    tiles = next(tiles for most, tiles in table.items() if rows <= most)
    return tiles[min((outputs > _NARROW) + (outputs > _WIDE), len(tiles) - 1)]
