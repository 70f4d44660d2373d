//! Vector clocks: how many rows of each origin a node holds.

use std::fmt;
use std::str::FromStr;

use super::msgpack::{Encode, Malformed, Reader};
use super::{Lsn, ReplicaId};

#[derive(Default, Clone, PartialEq, Eq)]
pub struct Vclock([Lsn; ReplicaId::COUNT]);

impl Vclock {
    #[inline]
    pub fn get(&self, id: ReplicaId) -> Lsn {
        self.0[usize::from(id.get())]
    }

    pub fn set(&mut self, id: ReplicaId, lsn: Lsn) {
        self.0[usize::from(id.get())] = lsn;
    }

    /// Takes the next LSN of `id`.
    pub fn advance(&mut self, id: ReplicaId) -> Lsn {
        let lsn = self.get(id).next();
        self.set(id, lsn);
        lsn
    }

    /// The sum of all components. It names files, and orders the positions of one node.
    pub fn signature(&self) -> u64 {
        self.0.iter().map(|lsn| lsn.0).sum()
    }

    /// Whether a node at `self` holds every replicated row that a node at `other` holds.
    pub fn covers(&self, other: &Self) -> bool {
        ReplicaId::members().all(|id| self.get(id) >= other.get(id))
    }

    /// This is like [`covers`](Self::covers), but includes local rows. It compares two positions of the same node.
    pub fn reaches(&self, other: &Self) -> bool {
        self.covers(other) && self.get(ReplicaId::LOCAL) >= other.get(ReplicaId::LOCAL)
    }

    /// Raises each component to that of `other`.
    pub fn merge(&mut self, other: &Self) {
        for (id, lsn) in other.components() {
            self.set(id, lsn.max(self.get(id)));
        }
    }

    /// The rows that both hold.
    pub fn common(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|id| self.0[id].min(other.0[id])))
    }

    /// Leaves out the local component, which means nothing to another node.
    pub fn replicated(&self) -> Self {
        let mut vclock = self.clone();
        vclock.set(ReplicaId::LOCAL, Lsn(0));
        vclock
    }

    pub fn is_empty(&self) -> bool {
        self.signature() == 0
    }

    pub fn components(&self) -> impl Iterator<Item = (ReplicaId, Lsn)> {
        let ids = std::iter::once(ReplicaId::LOCAL).chain(ReplicaId::members());
        ids.zip(self.0).filter(|(_, lsn)| lsn.0 > 0)
    }

    /// Encodes the replicated components, for a peer.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let vclock = self.replicated();
        out.map(vclock.components().count());
        for (id, lsn) in vclock.components() {
            out.uint(id.get()).uint(lsn.0);
        }
    }

    /// Decodes a peer's vclock, dropping its local component.
    pub fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let mut vclock = Self::default();
        for _ in 0..reader.map()? {
            vclock.set(ReplicaId::decode(reader)?, Lsn::decode(reader)?);
        }
        Ok(vclock.replicated())
    }
}

/// The form of file headers and error texts: `{0: 7, 1: 87}`.
impl fmt::Display for Vclock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (position, (id, lsn)) in self.components().enumerate() {
            write!(f, "{}{id}: {lsn}", if position > 0 { ", " } else { "" })?;
        }
        f.write_str("}")
    }
}

impl fmt::Debug for Vclock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Vclock {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let number = |text: &str| text.trim().parse::<u64>().map_err(|_| Malformed);
        let pairs = text.trim().strip_prefix('{').and_then(|text| text.strip_suffix('}'));
        let mut vclock = Self::default();
        for pair in pairs.ok_or(Malformed)?.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (id, lsn) = pair.split_once(':').ok_or(Malformed)?;
            let (id, lsn) = (ReplicaId::new(number(id)?).ok_or(Malformed)?, Lsn(number(lsn)?));
            if lsn > Lsn::MAX {
                return Err(Malformed);
            }
            vclock.set(id, lsn);
        }
        Ok(vclock)
    }
}

impl serde::Serialize for Vclock {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.components().collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vclock(text: &str) -> Vclock {
        text.parse().unwrap()
    }

    #[test]
    fn the_text_form_round_trips_and_rejects_what_is_out_of_range() {
        for text in ["{}", "{1: 5}", "{0: 7, 1: 87, 31: 2}"] {
            assert_eq!(vclock(text).to_string(), text);
        }
        for text in ["", "{32: 1}", "{1: -1}", "{1}", "{1: 18446744073709551615}"] {
            assert_eq!(text.parse::<Vclock>(), Err(Malformed), "{text}");
        }
    }

    #[test]
    fn local_rows_count_only_between_positions_of_one_node() {
        assert!(vclock("{1: 5}").covers(&vclock("{0: 9, 1: 5}")));
        assert!(!vclock("{1: 5}").reaches(&vclock("{0: 9, 1: 5}")));
        assert!(!vclock("{1: 9}").covers(&vclock("{1: 5, 2: 1}")));
    }
}
