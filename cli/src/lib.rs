//! Linux VMs for long-running agents, which sleep, wake and fork.
