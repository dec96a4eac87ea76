"""Every size at which the lowering changes method for speed. None of them changes a result by more than rounding.

They were chosen on two cores of an AMD Zen 5, Zen 3 and Zen 1, with `python -m benchmarks` and its other architectures.
Those for a GPU were chosen by the compiler's figures, with `hatch run cuda-compile:report`.
"""

VECTOR_LANES = 16
# XLA leaves smaller arrays to its own loops, which fuse well.
MIN_KERNEL_BOUNDARY_SIZE = 2**12
# Elementwise work on a short last dimension is done on a flat copy from this size.
MIN_FLATTENED_SIZE = 2**14
# A transposition gets a kernel of its own from this size, if both its sides fill a tile.
MIN_TILED_TRANSPOSE_SIZE = 2**16
TRANSPOSE_TILE = 8

# Matrix products
MIN_SWAPPED_WEIGHT_SIZE = 2**15
MAX_SWAPPED_ROWS = 128
# A result that is wider than this, relative to the depth, is a vocabulary. It would have to be transposed back.
MAX_SWAPPED_WIDENING = 8
# A float32 copy of one bfloat16 operand pays only if this many rows of the other read it.
MIN_WIDENED_ROWS = 96
# Eigen multiplies for a program that has at least this share of its multiply-adds in forms that suit it.
MIN_EIGEN_SHARE = 0.85
EIGEN_SWAPPED_ROWS = range(16, 2049)
MIN_EIGEN_ROWS = 16
SLAB_LANES = 32
MAX_SLABS = 18
MIN_SPLIT_DEPTH = 512
SPLITS = range(4, 65)
MAX_SWAPPED_BYTE_ROWS = 8
# A quantised weight is widened this many elements at a time, which stay in cache.
DEQUANTISED_TILE_SIZE = 2**18
# Up to here each row of a grouped product reads its group's matrix where it lies.
MAX_UNGROUPED_ROWS = 8
GROUPED_TILE_ROWS = 128

# Convolutions
MAX_DEPTHWISE_TAPS = 81
MAX_IM2COL_TAPS = 49
MAX_SHIFTED_TAPS = 9
MIN_OUTPUTS_PER_PREPARED_POSITION = 1
MIN_OUTPUTS_PER_SHIFTED_POSITION = 4
MIN_BFLOAT16_IM2COL_OUTPUTS = 64
MAX_IM2COL_SIZE = 2**24
MAX_LINE_POSITIONS_PER_OUTPUT = 8
# Narrow groups are joined up to this many output channels, and into at most this many blocks.
BLOCK_WIDTH = 32
MAX_BLOCKS = 32
MAX_PHASES = 16

# Winograd. With fewer channels or tiles, the transforms cost more than the products save.
MIN_WINOGRAD_CHANNELS = 64
MIN_WINOGRAD_TILES = 48
# Narrower layers gain too if there are many positions, unless one side is wide and its transform costly.
NARROW_WINOGRAD_CHANNELS = range(32, 128)
MIN_NARROW_WINOGRAD_POSITIONS = 2**13
MIN_BFLOAT16_WINOGRAD_POSITIONS_PER_OUTPUT = 32

# Folding. XLA leaves a layer to a slower kernel unless it has this many channels on one side.
FAST_KERNEL_CHANNELS = 17
# Beyond these, the zeros in the wider weight cost more than that kernel saves.
MAX_FOLDED_INPUTS = 4
MIN_FOLDED_OUTPUTS = 4
MIN_FOLDED_POSITIONS = 2**10

# Attention
QUERY_BLOCK = 256
MAX_CAUSAL_SPANS = 8
# On a GPU each span brings products of a new shape, which the compiler tunes one by one.
MAX_CUDA_CAUSAL_SPANS = 4
MAX_DECODING_QUERIES = 8
# A static cache is read in blocks, as far as it is filled.
CACHE_BLOCK = 128
MAX_CACHE_BLOCKS = 32
MIN_QUERIES_FOR_REPEATED_KEYS = 64
# How many scores exist at once: as many as the cache holds, unless XLA never stores them or runs on an accelerator.
CACHED_SCORES = 2**19
STREAMED_SCORES = 7 * 2**20
ACCELERATOR_SCORES = 2**28
CUDA_SCORES = 2**24
FLEX_ATTENTION_SCORES = 2**21

# Reductions and scans
MAX_REDUCTION_SLABS = 32
MIN_TWO_PASS_ARGMAX_LENGTH = 32
MIN_LOOPED_SCAN_LENGTH = 256
MIN_LOOPED_SCAN_WIDTH = 4
# The top few of a line at least this many times as long are sought in its best chunks alone.
MIN_TOP_K_RATIO = 64
# Up to here a window is unrolled into shifted slices, which XLA vectorises. Its own windowed reduction it does not.
MAX_UNROLLED_WINDOW = 64
MAX_UNROLLED_BAG = 32

# Rows that are gathered only to be added elsewhere go this many elements at a time.
MESSAGE_TILE_SIZE = 2**14
MIN_TILED_MESSAGES_SIZE = 2**18
MIN_MESSAGE_TILES = 4

# From here an operator with a slow form loses more than the tenth of a millisecond that ending a partition costs.
MIN_EAGER_SIZE = 2**15
MIN_SLIGHTLY_SLOW_SIZE = 2**19
