//! Keeping a gap out of the log until it has lasted.
//!
//! Members that have joined at different moments have xlogs from different positions. So at a first boot, one often
//! asks another for rows that only the founder has, and has got them from there by its next attempt.

use crate::proto::{Code, Error};

/// So many attempts in a row may end at a gap before that is logged.
const PASSING: u32 = 2;

/// Counts the attempts of one link, at either of its ends.
#[derive(Default)]
pub struct Gaps(u32);

impl Gaps {
    /// An attempt has worked, or has ended in `error`. An outcome that repeats is logged once.
    pub fn should_log(&mut self, error: Option<&Error>, has_changed: bool) -> bool {
        let is_gap = error.is_some_and(|error| error.code == Code::XLOG_GAP);
        self.0 = if is_gap { self.0.saturating_add(1) } else { 0 };
        match self.0 {
            1..=PASSING => false,
            count => has_changed || count == PASSING + 1,
        }
    }
}
