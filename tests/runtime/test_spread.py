from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cudaep.runtime.spread import Spread


@pytest.mark.parametrize("for_device", [False, True])
def test_what_is_reported_copied_is_there_while_other_threads_copy_too(for_device):
    values = np.random.default_rng(0).integers(1, 256, 3 << 20, np.uint8)

    def copy(nbytes):
        source, target, ready = values[1 : 1 + nbytes], np.zeros(nbytes + 64, np.uint8), 0
        spread = Spread(target.ctypes.data, source.ctypes.data, nbytes, 4, for_device)
        while ready < nbytes:
            ready = spread.through(ready + 1)
            assert np.array_equal(target[:ready], source[:ready])
        assert not target[nbytes:].any()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(copy, [0, 1, 63, 1 << 17, (1 << 17) + 65, (3 << 20) - 1] * 5))
