//! Tensor operators, gradients and random numbers over tensorlift's primitives.
