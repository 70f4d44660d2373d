//! The operations of UPDATE and UPSERT.

mod compute;
mod draft;
mod parse;

use super::format::Format;
use crate::proto::{Code, Result, Version};
use draft::Draft;

pub use parse::Program;

/// The items of arrays and maps that the operations of one request may move or search between them.
const MAX_WORK: usize = 1 << 24;

/// Whose rules a request is run by. The log holds requests, so the same row can give two results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// Tarantool 2.6 and older: no reaching past the end, no second change to a field.
    Strict,
    Current,
}

impl From<Version> for Dialect {
    fn from(version: Version) -> Self {
        if version < Version::new(2, 7, 0) { Self::Strict } else { Self::Current }
    }
}

/// What a failed operation does to the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Fail,
    /// As in an UPSERT; so are the operations that this dialect does not allow.
    Skip(Dialect),
}

pub struct Updated {
    pub tuple: Vec<u8>,
    /// Both dialects give this result. If not, the log must hold the result instead of the request.
    pub is_portable: bool,
}

impl Program<'_> {
    /// `is_bounded` holds a client to a limit on work, from which a logged request is exempt.
    pub fn run(
        &self,
        tuple: &[u8],
        format: &Format,
        on_failure: OnFailure,
        is_bounded: bool,
    ) -> Result<Updated> {
        let mut draft = Draft::new(tuple, on_failure != OnFailure::Skip(Dialect::Strict));
        for operation in &self.operations {
            match draft.apply(operation) {
                // Tarantool would not skip what only lycosa cannot do.
                Err(error) if on_failure == OnFailure::Fail || error.code == Code::UNSUPPORTED => {
                    return Err(error);
                }
                _ => {}
            }
            if is_bounded && draft.work() > MAX_WORK {
                return Err(Code::ILLEGAL_PARAMS.error(
                    "too many operations for so long an array or map; replace the tuple instead",
                ));
            }
        }
        Ok(draft.finish(format, tuple.len()))
    }
}
