//! A stored row.

mod cache;
mod counted;
mod evacuation;
mod extents;
mod pages;
mod shared;
mod slabs;

use std::fmt;

use super::tree::Item;
use crate::proto::msgpack::{self, Preview, Token};
use shared::SharedBytes;

pub use cache::flush as flush_free_lists;
pub use counted::Counted;
pub use evacuation::{Evacuation, Fragmentation};
pub use pages::slab_memory;

/// An immutable, shared MessagePack array: the very bytes that the client sent.
#[derive(Clone)]
pub struct Tuple(SharedBytes);

impl Tuple {
    #[inline]
    pub fn new(array: &[u8]) -> Self {
        Self(SharedBytes::new(array))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.get()
    }

    /// This is like `clone`, and cheaper for a tuple that is new.
    #[inline]
    pub fn share(&mut self) -> Self {
        Self(self.0.share())
    }

    /// An absent field reads as nil.
    #[inline]
    pub fn field(&self, number: u32) -> Token<'_> {
        msgpack::item(self.bytes(), number).unwrap_or(Token::Nil)
    }

    /// Tells apart two tuples with equal bytes, for as long as both are alive.
    #[inline]
    pub fn identity(&self) -> usize {
        self.0.as_ptr().addr()
    }

    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    #[inline]
    pub fn prefetch_header(&self) {
        super::prefetch::bytes(self.0.as_ptr(), 1);
    }

    /// Whether anybody else holds it.
    #[inline]
    pub fn is_shared(&self) -> bool {
        !self.0.is_only_owner()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.0.footprint()
    }
}

impl Item for Tuple {
    /// Its first bytes, which are all of a typical tuple. Its length is not read, since that would
    /// be the very wait to avoid.
    #[inline]
    fn prefetch(&self) {
        super::prefetch::bytes(self.0.as_ptr(), 129);
    }

    #[inline]
    fn size(&self) -> usize {
        self.bytes().len()
    }
}

impl fmt::Debug for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Preview(self.bytes()), f)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn tuples_of_every_size_keep_their_bytes_while_other_threads_free_their_neighbours() {
        let content = |len: usize, copy: usize| vec![(len + copy) as u8; len];
        let work = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut kept = Vec::new();
            for copy in 0..8 {
                let lens = (0..4200).chain((4200..70_000).step_by(997)).chain([5 << 20]);
                let mut made: Vec<_> =
                    lens.map(|len| (len, copy, Tuple::new(&content(len, copy)))).collect();
                random.shuffle(&mut made);
                let (dropped, clones) = (made.split_off(1000), made.clone());
                thread::spawn(move || drop((dropped, clones))).join().unwrap();
                kept.extend(made);
            }
            kept.iter()
                .for_each(|(len, copy, tuple)| assert!(tuple.bytes() == content(*len, *copy)));
        };
        thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || work(seed))));
    }

    #[test]
    fn a_tuple_takes_its_bytes_and_a_header_in_small_steps() {
        let memory = |len| Tuple::new(&vec![0; len]).memory();
        assert_eq!([16, 93, 250, 1000, 5000].map(memory), [24, 104, 272, 1024, 5461]);
        assert_eq!(memory(1_000_000), 1_015_808);
    }
}
