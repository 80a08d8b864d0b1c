//! Whole-product tests, with real guests.
