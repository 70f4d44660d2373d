//! The data directory: Tarantool's `.xlog` and `.snap` files, and recovery from them.

pub mod anonymous;
mod backup_mark;
pub mod block;
pub mod collection;
pub mod conflicts;
mod cursor;
mod directory;
pub mod divergences;
mod error;
pub mod followers;
pub mod manifest;
mod meta;
mod notes;
mod numbering;
mod reader;
mod records;
pub mod recovery;
mod redo;
pub mod rejoin;
pub mod releases;
pub mod role;
pub mod snapshot;
mod sparse_index;
#[cfg(feature = "cli")]
pub mod tools;
mod transfer;
pub mod undone;
mod wal;

pub use cursor::{Cursor, Step};
pub use directory::{Directory, FileKind, Signature};
pub use error::FileError;
pub use notes::Notes;
pub use transfer::Transfer;
pub use wal::{Wal, WalMode, WalPosition};

#[cfg(test)]
mod tests;
