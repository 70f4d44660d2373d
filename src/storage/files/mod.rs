//! The data directory: Tarantool's `.xlog` and `.snap` files, and recovery from them.

pub mod anonymous;
pub mod block;
mod cursor;
mod directory;
mod error;
pub mod followers;
mod meta;
mod reader;
pub mod recovery;
pub mod snapshot;
mod wal;

pub use cursor::{Cursor, Step};
pub use directory::{Directory, FileKind, Signature};
pub use error::FileError;
pub use wal::{Wal, WalMode, WalPosition};

#[cfg(test)]
mod tests;
