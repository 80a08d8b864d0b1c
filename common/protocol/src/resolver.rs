//! Keeps a static program's name lookups inside that program.
//!
//! Even a static glibc loads the modules that the host's `nsswitch.conf` names, such as `resolve`, `mdns4`
//! or `sss`. They are built for the host's own glibc, and can crash beside another. Only `files` and `dns`
//! are built in, from glibc 2.34 on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

const SOURCES: [(&CStr, &CStr); 4] =
    [(c"hosts", c"files dns"), (c"services", c"files"), (c"passwd", c"files"), (c"group", c"files")];

unsafe extern "C" {
    /// Declared in glibc's `nss.h`. It overrides one line of `nsswitch.conf`.
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

/// Each program that looks up a host or a user calls this first, before it starts a thread.
pub fn use_built_in_sources() {
    for (database, sources) in SOURCES {
        // SAFETY: both strings end in a zero, and glibc keeps neither.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
