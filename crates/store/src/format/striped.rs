//! The striped format: pax volumes over several destinations, each with the whole catalog.

mod balancer;
mod claim;
mod closing;
mod grouping;
mod index;
pub mod interrupted;
mod kept;
mod open_files;
pub mod options;
mod packer;
pub mod read;
mod reuse;
mod sharing;
pub mod write;
mod writers;
