//! The striped format: pax volumes over several destinations, each with the whole catalog.

mod balancer;
mod closing;
pub mod read;
pub mod write;
mod writers;
