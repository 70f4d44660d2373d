//! The rows with which a stream starts.

use std::collections::VecDeque;
use std::sync::Arc;

use itertools::Itertools;

use super::{CHUNK_SIZE, Reader};
use crate::storage::{Committed, Shape, Space, Tuple};

/// Gives the tuples of some spaces as they were at one moment, a chunk at a time.
pub struct Content {
    spaces: VecDeque<(Arc<Shape>, Space)>,
    /// The last tuple given of the first space.
    last: Option<Tuple>,
}

impl Content {
    pub fn new(data: &Committed, reader: &Reader) -> Self {
        let spaces = data.spaces().map(|space| (data.shapes.get(space.def.id), space));
        let spaces =
            spaces.filter(|(shape, _)| reader.wants(shape)).sorted_by_key(|(shape, _)| shape.id);
        Self { spaces: spaces.map(|(shape, space)| (shape, space.clone())).collect(), last: None }
    }

    /// Gives an upper bound of the bytes of the tuples that are left.
    pub fn size(&self) -> usize {
        self.spaces.iter().map(|(_, space)| space.memory()).sum()
    }
}

impl Iterator for Content {
    type Item = (Arc<Shape>, Vec<Tuple>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let ((shape, space), mut size) = (self.spaces.front()?, 0);
            let rest =
                space.primary().into_iter().flat_map(|primary| primary.after(self.last.as_ref()));
            let has_room = |tuple: &&Tuple| {
                size += tuple.memory() + size_of::<super::Change>();
                size < CHUNK_SIZE
            };
            let tuples: Vec<_> = rest.take_while_inclusive(has_room).cloned().collect();
            self.last = tuples.last().cloned();
            if self.last.is_some() {
                return Some((shape.clone(), tuples));
            }
            self.spaces.pop_front();
        }
    }
}
