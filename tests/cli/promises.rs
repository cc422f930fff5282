//! `take` exits with 0 only for a backup that is what it says.
