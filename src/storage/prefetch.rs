//! Asking the processor for memory before it is needed.

#![allow(unsafe_code)]

const CACHE_LINE: usize = 64;

/// Starts to fetch a cache line for each 64 of the `len` bytes from `start`, which need not be valid.
#[inline(always)]
pub fn bytes(start: *const u8, len: usize) {
    (0..len).step_by(CACHE_LINE).for_each(|offset| line(start.wrapping_add(offset)));
}

#[inline(always)]
pub fn value<T>(value: &T) {
    bytes(std::ptr::from_ref(value).cast(), size_of::<T>());
}

/// Claims the lines that a few more short appends to `buffer` will reach. A buffer that has been
/// through the kernel or another thread is in another core's cache, and each store would wait for it.
#[inline(always)]
pub fn for_appends(buffer: &[u8]) {
    let start = buffer.as_ptr_range().end.wrapping_add(8 * CACHE_LINE);
    line_for_write(start);
    line_for_write(start.wrapping_add(CACHE_LINE));
}

#[inline(always)]
fn line_for_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `line`. A processor that lacks the instruction takes it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as for `line`.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
fn line(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint. It changes nothing, and does not fault on any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
