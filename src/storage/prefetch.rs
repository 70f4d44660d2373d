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
