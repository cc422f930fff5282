//! `take` on servers with the settings of production.
