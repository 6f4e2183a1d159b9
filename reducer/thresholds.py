"""Every number that decides a verdict, each with its reason.

A relative error is the largest difference in an output, divided by the size of that output's largest values.
`tests/test_thresholds.py` has a case on each side of every number here. Budgets, such as how many sessions a search may
take, decide no verdict and stay with their code.
"""

# --- Tolerances: the relative error that a healthy model may have. docs/verdicts.md has the measurements.

FLOAT32_TOLERANCE = 1e-3  # healthy networks reach 8e-4 under TF32, which is CUDA's default
FLOAT16_TOLERANCE = 1e-2  # ten times the type's rounding; healthy networks reach 2e-3
BFLOAT16_TOLERANCE = 5e-2  # the type has three bits fewer than float16
INT8_TOLERANCE = 1e-1  # for a side that is told to compute float32 tensors in 8 bits
# Healthy quantized models stay below these against their originals.
EIGHT_BIT_CONVERSION_TOLERANCE = 0.15
FOUR_BIT_CONVERSION_TOLERANCE = 0.5
# Below this, float32's own rounding explains a difference, and no cause is looked for.
FLOAT32_ROUNDING = 1e-5

# --- Rounding or a bug?

# The relative noise that imitates one rounding in each type. In float32 it is several units in the last place, since
# kernels approximate their functions.
FLOAT32_NOISE = 1e-6
FLOAT16_NOISE = 1e-3
BFLOAT16_NOISE = 8e-3
INT8_NOISE = 1e-2
# A sum of n terms that is kept in its own type is off by about the root of n, times this fraction of the type's noise.
NOISE_PER_ROOT_OF_TERMS = 0.15
# An error counts as rounding up to this many times as far as noise moves the result. A few draws miss the worst case.
NOISE_MARGIN = 5
# Something is called the cause of a difference if the difference gets this many times smaller without it.
LEAST_FALL = 4
# The same for computing in float32. It is stricter, since a bug's error is often a few times smaller there too.
LEAST_FALL_IN_FLOAT32 = 8
# Rounding flips only the values that lie near a step. If more than this fraction of them differs, something is wrong.
MOST_FLIPPED_FRACTION = 0.02
# Flipped quantizers move a healthy model's outputs by a few percent, so they do not explain a larger relative error.
MOST_ERROR_FROM_FLIPS = 0.15
# A subgraph that holds whole 8-bit quantizers may be off by this many of their steps, or by this relative error.
MOST_QUANTIZER_STEPS = 2
TOLERANCE_ACROSS_QUANTIZERS = 0.02

# --- Are failing nodes the user's bug?

# Their error must move the outputs this many times as far as mere rounding in the same place does.
LEAST_LEAD_OVER_ROUNDING = 2
# A cure that leaves more than this fraction of the error has shown nothing, since any change shuffles the rounding.
MOST_LEFT_BY_A_CURE = 0.8
# Something makes most of an error if no more than this fraction is left without it.
MOST_LEFT_BY_MAIN_CAUSE = 0.5
# The user's --original sides with the side that is this many times nearer to it than the other.
CLEARLY_NEARER = 4
# A search keeps a relative error above the first of these that it started above, or it would drift into rounding.
LARGE_ERRORS = (0.02, 0.01)

# --- Is a lossy conversion right, where the user has given no --metric? docs/metrics.md has the rule.

# Labels hold if this fraction of them agrees. Any change of precision flips a few that are nearly tied.
AGREEING_LABELS = 0.98
# Fewer agreeing labels are enough if the scores have barely moved: pairs of such a fraction and a centred error.
TIED_LABELS = ((0.85, 0.05), (0.0, 0.005))
# Scores have changed, whatever their labels do, beyond this centred error or this mean KL divergence.
CHANGED_CENTRED_ERROR = 0.25
CHANGED_KL = 0.1
# Fewer labels than this can all agree by chance.
LEAST_TELLING_LABELS = 32
# An embedding that is beyond the tolerance may still be right if each row's cosine is at least this.
SAME_DIRECTION = 0.99
# A state is no result, and its harm shows in the other outputs. By itself it is wrong only beyond this `max`.
MOST_ERROR_OF_STATE = 0.5

# --- The control of a metric

# Scores follow the truth if their error is at most this fraction of how much the true scores vary. A constant answer
# cannot get below 1.
MOST_ERROR_OF_VARIATION = 0.5

# --- Has a decoder chosen another token at a near tie?

# The true token may lead by twice the tolerance, but by no more than these. Four-bit weights have a tolerance of 50%,
# and some models shift all logits by -100. A lead of 0.25 makes a token 28% likelier than the other.
NEAR_TIE_OF_LARGEST_LOGIT = 0.02
NEAR_TIE_IN_LOGITS = 0.25

# --- Is the model itself at fault?

# A repaired batch must give each row what it gets alone, up to this relative error. Dynamic quantization takes one
# scale for the whole batch, while rows that mix are off by about their own size.
MOST_ERROR_BETWEEN_ROWS = 0.1

# --- Is the target slower, or does it take more memory? docs/speed.md has the method.

# Between two processes of the reference, times may differ by this factor on a quiet machine. Beyond it, the noise may
# leave the answer open.
QUIET_SPREAD = 1.15
# Less memory than this, more or less, is no failure. A session of a tiny model takes 6 to 12 MB, by release.
LEAST_MEMORY_GAP = 16e6
# Memory counts as growing if the runs after the first few keep adding this many bytes.
LEAST_GROWTH = 8e6
# Nodes are a cause if they hold at least this fraction of the model's gap.
LEAST_SHARE_OF_GAP = 0.1
