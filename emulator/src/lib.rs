//! An emulated host with a real KVM, for machines that have none.
