//! Schedules tensorlift's fused kernels as loop IR.
