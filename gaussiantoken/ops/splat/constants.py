"""Constants shared by all backends."""

# The absolute value of a scale is clamped to this range, so that zero and infinite scales have a defined result.
MIN_SCALE = 1e-6
MAX_SCALE = 1e12

# Fast paths may skip cells further than this many standard deviations from a mean: exp(-5^2 / 2) = 3.7e-6.
CUTOFF_SIGMAS = 5.0

# Offsets are clamped to this many standard deviations. The weight there is zero, and its gradient avoids 0 * inf.
MAX_OFFSET_SIGMAS = 64.0
