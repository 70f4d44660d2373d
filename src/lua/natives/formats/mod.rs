//! The natives of the modules that only compute: numbers, times, digests and text.

use super::Natives;

pub fn register(_natives: &mut Natives) {}
