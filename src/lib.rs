//! An ahead-of-time compiler from tensor graphs to native CPU code.
