//! Lowers Cranelift IR with 256- and 512-bit vectors to x86-64.
