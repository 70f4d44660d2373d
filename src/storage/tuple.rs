//! A stored row.

use std::fmt;

use triomphe::ThinArc;

use crate::proto::msgpack::{self, Preview, Token};

/// An immutable, shared MessagePack array: the very bytes that the client sent.
#[derive(Clone)]
pub struct Tuple(ThinArc<(), u8>);

impl Tuple {
    /// The reference count and the length, which precede the bytes in the same allocation.
    const HEADER: usize = 16;

    pub fn new(array: &[u8]) -> Self {
        Self(ThinArc::from_header_and_slice((), array))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0.slice
    }

    /// An absent field reads as nil.
    #[inline]
    pub fn field(&self, number: u32) -> Token<'_> {
        msgpack::item(self.bytes(), number).unwrap_or(Token::Nil)
    }

    /// Tells apart two tuples with equal bytes, for as long as both are alive.
    pub fn identity(&self) -> usize {
        self.0.as_ptr().addr()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    pub fn memory(&self) -> usize {
        (Self::HEADER + self.bytes().len()).next_multiple_of(16)
    }
}

impl fmt::Debug for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Preview(self.bytes()), f)
    }
}
