//! Files and databases that change their shape while they are read.
