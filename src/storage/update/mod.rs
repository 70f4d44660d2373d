//! The operations of UPDATE and UPSERT.

mod compute;
mod dialect;
mod draft;
mod fields;
mod flat;
mod parse;

use super::format::Format;
use crate::proto::{Code, Result};
use draft::Draft;

pub use dialect::{Author, Dialect};
pub use fields::Fields;
pub use parse::Program;

/// The items of arrays and maps that the operations of one request may move or search between them.
const MAX_WORK: usize = 1 << 24;

/// What a failed operation does to the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Fail,
    /// The operation is skipped, as in an UPSERT. So are those that the dialect does not allow.
    Skip,
}

pub struct Updated {
    pub tuple: Vec<u8>,
    /// Every release gives this result. If not, the log must hold the result instead of the request.
    pub is_portable: bool,
}

impl Program<'_> {
    /// `is_bounded` holds a client to a limit on work, from which a logged request is exempt.
    pub fn run(
        &self,
        tuple: &[u8],
        format: &Format,
        (on_failure, dialect): (OnFailure, Dialect),
        is_bounded: bool,
    ) -> Result<Updated> {
        if let Some(tuple) = flat::run(&self.operations, tuple) {
            return Ok(Updated { tuple, is_portable: true });
        }
        let mut draft = Draft::new(tuple, dialect, on_failure, is_bounded);
        let mut is_harmless = true;
        for (number, operation) in self.operations.iter().enumerate() {
            match draft.apply(operation) {
                // Tarantool would not skip what only lycosa cannot do.
                Err(error) if on_failure == OnFailure::Fail || error.code == Code::UNSUPPORTED => {
                    return Err(error);
                }
                // Tarantool 2.6 crashes on a path into a value that an earlier operation has changed.
                Err(_) => is_harmless &= number == 0 || operation.path.is_none(),
                Ok(()) => {}
            }
            if is_bounded && draft.work() > MAX_WORK {
                return Err(Code::ILLEGAL_PARAMS.error(
                    "too many operations for so long an array or map; replace the tuple instead",
                ));
            }
        }
        let updated = draft.finish(format, tuple.len());
        Ok(Updated {
            is_portable: updated.is_portable && self.is_portable() && is_harmless,
            ..updated
        })
    }
}
