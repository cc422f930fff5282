//! `check` and `verify` fail on what is broken, and only on that.
