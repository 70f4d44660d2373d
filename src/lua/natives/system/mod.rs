//! The natives that reach the host: files, sockets, processes and the terminal. A sandbox has none of them.

use super::Natives;

pub fn register(_natives: &mut Natives) {}
