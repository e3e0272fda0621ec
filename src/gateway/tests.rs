//! The queue under races, and routing.
