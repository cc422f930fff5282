//! Members that hang, locks between hosts, and changes to the marker.
