//! pbackup as its users run it: the real program, real servers and real filesystems.

mod support;

mod chain_refusals;
mod chains;
mod copy_methods;
mod copying;
mod crashes;
mod damage;
mod delta;
mod destinations;
mod directory;
mod drill;
mod encryption;
mod expiry;
mod faults;
mod formats;
mod histories;
mod hostile;
mod objects;
mod online;
mod pages;
mod prefetch;
mod recovery;
mod refusals;
mod remote;
mod reporting;
mod repository;
mod runbook;
mod server_faults;
mod stock;
mod stopped;
mod stored;
mod traps;
mod tuning;
