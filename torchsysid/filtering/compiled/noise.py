"""SplitMix64 (Steele, Lea and Flood 2014): number k of a stream is a hash of ``key + k * GOLDEN``.

So the whole state of a filter's noise is one counter, and lanes or threads take numbers side by side.
"""

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
LAST_SHIFT = 31
