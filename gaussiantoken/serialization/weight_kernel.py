"""The context model's weights in one pass over its distance table. It is imported only for long sequences."""

import numpy as np

from gaussiantoken.ops.cpu_runtime import compile_kernel


@compile_kernel(fastmath=False)  # the file format needs exactly one rounding for each operation
def gather_weights(counts: np.ndarray, table: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the weights [M, N] for the rows `neighbors` [2, M] of the smoothed distances `table`."""
    weights = np.empty((neighbors.shape[1], len(counts)))
    for row in range(len(weights)):
        above, left = table[neighbors[0, row]], table[neighbors[1, row]]
        for symbol in range(len(counts)):
            weights[row, symbol] = counts[symbol] / (above[symbol] * left[symbol])
    return weights
