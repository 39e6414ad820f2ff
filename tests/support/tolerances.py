"""How far results may lie apart that ought to be the same, and why."""

# For the float32 weights of two runs of SGD that add their gradients in different orders. A weight
# below 1 is rounded by 2**-24 in each step. The other order changes its gradient by a few such
# units, of which a rate of 0.05 with momentum 0.9 passes on half. That is about 4 units a step, and
# the tests take at most 30 steps: 30 * 4 * 2**-24 is 7e-6.
SGD_ROUNDING = 1e-5
# AdamW divides a gradient by its own size, so it magnifies the rounding of one that nearly cancels,
# and no bound follows from float32. This is a twentieth of one step at the default rate of 0.002,
# whereas a wrong gradient moves some weight by a whole step.
ADAMW_ROUNDING = 1e-4
# For a time on the simulated clock. The monitor looks every 0.5 s, so it acts up to one look late.
ONE_LOOK_S = 0.6
