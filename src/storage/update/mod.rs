//! The operations of UPDATE and UPSERT.

mod compute;
mod draft;
mod parse;

use super::format::Format;
use crate::proto::{Code, Result, Version};
use draft::Draft;

pub use parse::Program;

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
    pub fn run(&self, tuple: &[u8], format: &Format, on_failure: OnFailure) -> Result<Updated> {
        let mut draft = Draft::new(tuple, on_failure != OnFailure::Skip(Dialect::Strict));
        for operation in &self.operations {
            match draft.apply(operation) {
                // Tarantool would not skip what only lycosa cannot do.
                Err(error) if on_failure == OnFailure::Fail || error.code == Code::UNSUPPORTED => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(draft.finish(format, tuple.len()))
    }
}
