//! Makes a program of a target, and bounds its memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// What one input, of a few KiB, may make the code hold. libFuzzer's own limit on allocations needs a
/// sanitizer, and its limit on resident memory misses what is reserved and never touched.
const MAX_HELD_BYTES: isize = 32 << 20;

static HELD_BYTES: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

/// Beyond the bound it aborts, and libFuzzer then keeps the input.
struct Bounded;

// SAFETY: each call is passed on to the system's allocator, and none unwinds.
unsafe impl GlobalAlloc for Bounded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size().cast_signed();
        // A panic's backtrace takes more than the bound.
        if HELD_BYTES.load(Relaxed).saturating_add(size) > MAX_HELD_BYTES && !std::thread::panicking() {
            eprintln!("ERROR: {size} more bytes would take the heap over {MAX_HELD_BYTES}");
            std::process::abort();
        }
        HELD_BYTES.fetch_add(size, Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size().cast_signed(), Relaxed);
        // SAFETY: the pointer came from `System.alloc`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The program first writes the target's seeds into the directory `$RAMET_FUZZ_CORPUS`, if that is set.
#[macro_export]
macro_rules! fuzz {
    ($target:path) => {
        libfuzzer_sys::fuzz_target!(
            init: if let Some(corpus) = std::env::var_os("RAMET_FUZZ_CORPUS") {
                $target.write_seeds(corpus.as_ref());
            },
            |input: &[u8]| {
                ($target.run)(input);
            }
        );
    };
}
