//! Rules for the shape of the source. The tests read it, and need no other crate to build.

mod circles;
mod dependencies;
mod messages;
mod source;
mod type_names;
