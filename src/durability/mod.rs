//! The cores of the WalWriter and of the Checkpointer. They reach the files through the disk trait.

pub mod checkpoints;
mod holds;
pub mod log;
pub mod retention;
#[cfg(test)]
mod tests;
