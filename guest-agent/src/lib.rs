//! The init and agent inside each guest.
