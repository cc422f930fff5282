//! No error of a write, a close or a sync is lost, on any filesystem.
