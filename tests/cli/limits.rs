//! pbackup fits the limits of its container and its user, or says which one is in the way.
