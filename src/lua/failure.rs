//! The ways in which a native function fails.

use std::io;

use crate::proto::{self, Code};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// It is raised as a `box.error`.
    Box(proto::Error),
    /// It is raised as a string.
    Text(String),
    /// It is not raised. The function returns nil, the `errno` and the message.
    System(io::Error),
    /// It is raised as the error of this type.
    Typed(&'static str, &'static str),
}

impl Failure {
    pub const CANCELLED: Self = Self::Typed("FiberIsCancelled", "fiber is cancelled");

    pub fn unconfigured() -> Self {
        Code::UNCONFIGURED.error("Please call box.cfg{} first").into()
    }
}

impl From<proto::Error> for Failure {
    fn from(error: proto::Error) -> Self {
        Self::Box(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}
