//! pbackup's stored formats: containers, destinations, the catalog and chains.
