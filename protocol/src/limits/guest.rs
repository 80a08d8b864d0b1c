//! The limits of a guest's agent.
