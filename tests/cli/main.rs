//! pbackup as its users run it: the real program, real servers and real filesystems.

mod support;

mod chain_refusals;
mod chains;
mod copy_methods;
mod directory;
mod formats;
mod hostile;
mod online;
mod refusals;
mod reporting;
mod stock;
mod stopped;
mod traps;
