//! Finding tuples of a system space without reading all of it.

use foldhash::HashSet;
use itertools::Either;

use super::Space;
use crate::proto::msgpack::{Encode, Token, encoded};
use crate::storage::index::Index;
use crate::storage::key::Entry;
use crate::storage::tree::Direction;
use crate::storage::tuple::Tuple;

impl Space {
    /// Gives the tuples that have the number `value` in `field`. It reads them all if no index starts with that field.
    pub fn tuples_with(&self, field: u32, value: u32) -> impl Iterator<Item = &Tuple> {
        let is_wanted = move |tuple: &Tuple| tuple.field(field) == Token::Uint(value.into());
        let first: Vec<u8> = encoded(|out| out.array(1).uint(value));
        let index = self.indexes.iter().find(|index| index.def.parts[0].field == field);
        match index.and_then(|index| index.run_from(&first, is_wanted)) {
            Some(run) => Either::Left(run.into_iter()),
            None => Either::Right(self.tuples().filter(move |tuple| is_wanted(tuple))),
        }
    }

    /// Gives the tuples whose first field, which is the primary key, is text that starts with `prefix`.
    pub fn tuples_starting_with(&self, prefix: &str) -> Vec<&Tuple> {
        let is_wanted = |tuple: &Tuple| matches!(tuple.field(0), Token::Str(key) if key.starts_with(prefix.as_bytes()));
        let first: Vec<u8> = encoded(|out| out.array(1).str(prefix));
        self.indexes.first().and_then(|index| index.run_from(&first, is_wanted)).unwrap_or_default()
    }

    /// Gives the tuples that only this space has, and those that only its clone `later` has. The cost is that of the changes.
    pub fn differences<'a>(&'a self, later: &'a Self) -> [Vec<&'a Tuple>; 2] {
        let unshared = (self.indexes.first().zip(later.indexes.first()))
            .and_then(|(old, new)| old.entries.unshared(&new.entries, usize::MAX));
        let [mut before, mut after] =
            unshared.unwrap_or_else(|| [self, later].map(|it| it.tuples().collect()));
        let [old, new] = [&before, &after]
            .map(|tuples| HashSet::from_iter(tuples.iter().map(|it| it.identity())));
        before.retain(|tuple| !new.contains(&tuple.identity()));
        after.retain(|tuple| !old.contains(&tuple.identity()));
        [before, after]
    }
}

impl Index {
    /// Gives the tuples from the key `first` on, for as long as they are wanted.
    fn run_from(&self, first: &[u8], is_wanted: impl Fn(&Tuple) -> bool) -> Option<Vec<&Tuple>> {
        let key = self.order.prefix(first).ok()?;
        let hint = self.order.hint_of_key(&key);
        let is_before =
            |hint, tuple: &Tuple| self.order.compare_with_key(Entry { hint, tuple }, &key).is_lt();
        let tuples = self.entries.walk(Direction::Forward, hint, is_before).map(|(_, tuple)| tuple);
        Some(tuples.take_while(|tuple| is_wanted(tuple)).collect())
    }
}
