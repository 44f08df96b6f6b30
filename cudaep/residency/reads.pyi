from collections.abc import Sequence

from cudaep.residency.slots import Read

def read_into(reads: Sequence[Read], slot: memoryview) -> None: ...
