//! Rows for a collated primary key, from a program whose collations differ from ours.
//!
//! lycosa's first release takes more strings for equal, such as `O'Brien` and `O’Brien`. To give the same
//! data, its rows must find the tuple that has the other spelling. A Tarantool with an older ICU takes fewer.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;

use super::Database;
use crate::proto::msgpack::{self, Encode, Reader};
use crate::proto::{Code, Dml, IndexId, Result, SpaceId, Write};
use crate::storage::collation;
use crate::storage::dml::{Record, Source};
use crate::storage::index::Index;
use crate::storage::key::{KeyDef, Part};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;

/// This covers just the spaces that such rows have reached.
#[derive(Default)]
pub struct Spellings(HashMap<SpaceId, Seen>);

/// Every encoded string that has been in a key of one space, by its part and its sort key in that release.
struct Seen {
    order: Arc<KeyDef>,
    strings: HashMap<(usize, Vec<u8>), BTreeSet<Vec<u8>>>,
}

/// Each part of `key`, with its sort key if it is a collated string.
fn parts<'a>(primary: &Index, key: &'a [u8]) -> Vec<(&'a [u8], Option<Vec<u8>>)> {
    let pairs = primary.def.parts.iter().zip(msgpack::items(key));
    let sort_key = |part: &Part, value| {
        let text = Reader::new(value).blob().ok()?;
        Some(part.collation.as_ref()?.first_release_sort_key(text))
    };
    pairs.map(|(part, value)| (value, sort_key(part, value))).collect()
}

impl Seen {
    fn of(space: &Space, primary: &Index) -> Self {
        let mut seen = Self { order: primary.order.clone(), strings: HashMap::default() };
        space.tuples().for_each(|tuple| seen.add(primary, tuple));
        seen
    }

    fn add(&mut self, primary: &Index, tuple: &Tuple) {
        let key = primary.order.position_of(primary.order.entry(tuple));
        for (position, (value, sort_key)) in parts(primary, &key).into_iter().enumerate() {
            if let Some(sort_key) = sort_key {
                self.strings.entry((position, sort_key)).or_default().insert(value.to_vec());
            }
        }
    }

    fn find<'a>(&self, primary: &'a Index, key: &[u8]) -> Option<&'a Tuple> {
        let spellings =
            parts(primary, key).into_iter().enumerate().map(|(position, part)| match part {
                (value, None) => vec![value],
                (_, Some(sort_key)) => {
                    let seen = self.strings.get(&(position, sort_key));
                    seen.into_iter().flatten().map(Vec::as_slice).collect()
                }
            });
        spellings.multi_cartesian_product().find_map(|parts| {
            let key: Vec<u8> = msgpack::encoded(|out| out.array(parts.len()).raw(&parts.concat()));
            primary.get(&primary.order.exact(&key).ok()?)
        })
    }
}

impl Spellings {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.0.remove(&space);
    }

    /// This must see every tuple that is put into any space.
    #[cold]
    pub fn note(&mut self, space: &Space, tuple: &Tuple) {
        if let (Some(seen), Ok(primary)) = (self.0.get_mut(&space.def.id), space.primary()) {
            seen.add(primary, tuple);
        }
    }

    /// The tuple that `key` names in the first release alone.
    fn other(&mut self, space: &Space, key: &[u8]) -> Option<Tuple> {
        let primary = space.primary().ok()?;
        if primary.get(&primary.order.exact(key).ok()?).is_some() {
            return None;
        }
        // Deleted keys are kept, for a write that is undone, until they outnumber the others.
        let is_current = |seen: &Seen| {
            seen.order == primary.order
                && seen.strings.len() <= 1024 + 2 * space.len() * primary.def.parts.len()
        };
        if !self.0.get(&space.def.id).is_some_and(is_current) {
            self.0.insert(space.def.id, Seen::of(space, primary));
        }
        self.0[&space.def.id].find(primary, key).cloned()
    }
}

fn primary_key(space: &Space, dml: &Dml) -> Option<Vec<u8>> {
    match &dml.write {
        Write::Replace { tuple } | Write::Upsert { tuple, .. } => space.key_of(&Tuple::new(tuple)),
        Write::Delete { index: IndexId::PRIMARY, key }
        | Write::Update { index: IndexId::PRIMARY, key, .. } => Some(key.to_vec()),
        _ => None,
    }
}

impl Database {
    /// Refuses a Tarantool's row that meets a tuple here, and with ICU 71 would meet none.
    #[inline]
    pub(super) fn check_spelling(&self, dml: &Dml) -> Result<()> {
        let doubtful = || {
            let space = self.catalog.find(dml.space).filter(|space| space.has_collated_key())?;
            let (primary, theirs) = (space.primary().ok()?, primary_key(space, dml)?);
            let ours = space.key_of(primary.get(&primary.order.exact(&theirs).ok()?)?)?;
            let newest = |key| {
                let texts = msgpack::items(key).filter_map(|part| Reader::new(part).text().ok());
                texts.flat_map(str::chars).filter(|it| collation::is_new_in_icu_72(*it))
            };
            newest(&ours).ne(newest(&theirs)).then_some(&space.def.name)
        };
        doubtful().map_or(Ok(()), |space| {
            Err(Code::UNSUPPORTED.error(format!(
                "Two keys of space '{space}' differ in a character of Unicode 15, and are one here but two \
                 before ICU 72; delete one of them on the peer, then run 'lycosa rejoin' here"
            )))
        })
    }

    /// Returns `None` unless the row means another tuple there than here. `is_from_peer`: it is to be logged again.
    #[cold]
    pub(super) fn execute_respelled(
        &mut self,
        dml: &Dml,
        is_from_peer: bool,
    ) -> Option<Result<Record>> {
        let space = self.catalog.find(dml.space).filter(|space| space.has_collated_key())?;
        let key = primary_key(space, dml)?;
        let old = self.spellings.other(space, &key)?;
        let (index, key) = (IndexId::PRIMARY, space.key_of(&old)?.into());
        let writes = match dml.detached().0.write {
            Write::Replace { .. } if is_from_peer => {
                return Some(Err(Code::UNSUPPORTED.error(format!(
                    "lycosa's first release has replaced a tuple of space '{}' whose key is another one \
                     to Tarantool; once the peer is upgraded, run 'lycosa rejoin' here",
                    space.def.name
                ))));
            }
            replace @ Write::Replace { .. } => vec![Write::Delete { index, key }, replace],
            Write::Update { operations, .. } => vec![Write::Update { index, key, operations }],
            Write::Upsert { operations, .. } => {
                vec![Write::Upsert { tuple: old.bytes().to_vec().into(), operations }]
            }
            _ => vec![Write::Delete { index, key }],
        };
        let execute = |write: Write<'static>| {
            let dml = Dml { space: dml.space, write };
            Ok(match self.execute(&dml, Source::Log(Dialect::OURS))?.1 {
                Record::Request => Record::Instead(dml.write.into()),
                record => record,
            })
        };
        writes.into_iter().map(execute).reduce(Result::and)
    }
}
