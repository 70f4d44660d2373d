//! The old and new tuples that a node keeps with each row of its log, for change streams.
//!
//! They are the last entry of the row's body, under a key that Tarantool passes over. A plain INSERT or REPLACE that has
//! met no tuple needs none, since its request says it all. The entry is one binary value, which a reader that has no use
//! for it skips at once. It has these values for each change:
//!
//! 1. The space, or nil for that of the request.
//! 2. The new tuple, nil for none, or true for the request's own.
//! 3. Nil if there is no old tuple. Otherwise the counts of its first and last bytes that the new tuple has too, and the
//!    bytes between them.

use super::msgpack::{self, Encode, Encoded, Malformed, NIL, Reader, TRUE, Token};
use super::{Dml, Header, RowRef, SpaceId, key};

const MAP_OF_TWO: u8 = 0x82;
const BIN8: u8 = 0xc4;
const BIN32: u8 = 0xc6;
const WORD: usize = size_of::<u128>();

/// What a row of a log tells of its effects. Its header has this.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recorded {
    /// Tarantool or the first release has logged it, or it is about a space that is not streamed.
    Nothing,
    Effects,
    /// Its space is in `wal_without_old_rows`.
    OptedOut,
}

/// What a row has done to one tuple. It has neither if the request has found none.
#[derive(Debug, Clone, PartialEq)]
pub struct TupleEffect<'a> {
    pub space: SpaceId,
    pub old: Option<Encoded<'a>>,
    pub new: Option<&'a [u8]>,
}

/// The effects of one row, as they are being added to its body.
pub struct EffectsWriter<'a> {
    rows: &'a mut Vec<u8>,
    start: usize,
    request: Option<&'a Dml<'a>>,
}

/// Whether [`EffectsWriter`] can add to this body.
#[inline]
pub fn has_room_for_effects(body: &[u8]) -> bool {
    matches!(body.first(), Some(MAP_OF_TWO..0x8e))
}

impl<'a> EffectsWriter<'a> {
    /// Adds what `fill` gives to the body that starts at `body` and ends `rows`. `request` is the one in that body.
    #[inline]
    pub fn attach(
        rows: &'a mut Vec<u8>,
        body: usize,
        request: Option<&'a Dml<'a>>,
        fill: impl FnOnce(&mut Self),
    ) {
        msgpack::extend_map(body, rows).uint(key::EFFECTS).raw(&[BIN8, 0]);
        let mut writer = Self { start: rows.len(), rows, request };
        fill(&mut writer);
        let Self { rows, start, .. } = writer;
        match u8::try_from(rows.len() - start) {
            Ok(len) => rows[start - 1] = len,
            Err(_) => {
                let len = u32::try_from(rows.len() - start).expect("the journal limits effects");
                rows[start - 2] = BIN32;
                rows.splice(start - 1..start, len.to_be_bytes());
            }
        }
    }

    /// Whether a body needs no entry for this effect, if that is its only one.
    #[inline]
    pub fn is_implied(body: &[u8], request: &Dml, effect: &TupleEffect) -> bool {
        body[0] == MAP_OF_TWO && effect.old.is_none() && Self::is_offered(request, effect)
    }

    #[inline]
    fn is_offered(request: &Dml, TupleEffect { space, new, .. }: &TupleEffect) -> bool {
        *space == request.space && new.is_some() && *new == request.write.offered_tuple()
    }

    #[inline]
    pub fn push(&mut self, effect: &TupleEffect) {
        match self.request.is_some_and(|request| request.space == effect.space) {
            true => self.rows.raw(NIL),
            false => self.rows.uint(effect.space.0),
        };
        let is_offered = self.request.is_some_and(|request| Self::is_offered(request, effect));
        self.rows.raw(if is_offered { TRUE } else { effect.new.unwrap_or(NIL) });
        let Some(old) = effect.old.as_deref() else { return self.rows.extend(NIL) };
        let new = effect.new.unwrap_or_default();
        let head = common_head(old, new);
        let tail = common_tail(&old[head..], &new[head..]);
        self.rows.uint(head as u64).uint(tail as u64).bin(&old[head..old.len() - tail]);
    }
}

/// The word that differs tells by itself in which byte, where a loop would be a branch to guess.
#[inline]
fn common_head(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    for (a, b) in a.as_chunks::<WORD>().0.iter().zip(b.as_chunks::<WORD>().0) {
        match u128::from_le_bytes(*a) ^ u128::from_le_bytes(*b) {
            0 => len += WORD,
            difference => return len + difference.trailing_zeros() as usize / 8,
        }
    }
    len + a[len..].iter().zip(&b[len..]).take_while(|(a, b)| a == b).count()
}

#[inline]
fn common_tail(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    for (a, b) in a.as_rchunks::<WORD>().1.iter().rev().zip(b.as_rchunks::<WORD>().1.iter().rev()) {
        match u128::from_be_bytes(*a) ^ u128::from_be_bytes(*b) {
            0 => len += WORD,
            difference => return len + difference.trailing_zeros() as usize / 8,
        }
    }
    let (a, b) = (&a[..a.len() - len], &b[..b.len() - len]);
    len + a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count()
}

impl<'a> RowRef<'a> {
    /// Gives the entries before the effects, and the effects, if the row has an entry for them.
    #[inline]
    fn split_effects(&self) -> Result<Option<[&'a [u8]; 2]>, Malformed> {
        if self.header.recorded() != Recorded::Effects
            || matches!(self.body.first(), None | Some(&MAP_OF_TWO))
        {
            return Ok(None);
        }
        let mut reader = Reader::new(self.body);
        let others = reader.map()?.checked_sub(1).filter(|count| *count < 15).ok_or(Malformed)?;
        reader.skip(2 * u64::from(others))?;
        let entries = &self.body[1..self.body.len() - reader.rest().len()];
        match reader.uint()? {
            key::EFFECTS => Ok(Some([entries, reader.blob()?])),
            _ => Err(Malformed),
        }
    }

    /// Appends the body without its effects, for a follower that works them out for itself.
    #[inline]
    pub fn put_request(&self, out: &mut Vec<u8>) {
        match self.split_effects() {
            Ok(Some([entries, _])) => out.raw(&[self.body[0] - 1]).raw(entries),
            _ => out.raw(self.body),
        };
    }

    /// Gives the effects that are recorded. `request` is the row's.
    pub fn effects(&self, request: &'a Dml) -> Result<Vec<TupleEffect<'a>>, Malformed> {
        let offered = request.write.offered_tuple();
        let Some([_, encoded]) = self.split_effects()? else {
            let implied = TupleEffect { space: request.space, old: None, new: offered };
            let is_recorded = self.header.recorded() == Recorded::Effects;
            return Ok(Vec::from_iter(is_recorded.then_some(implied)));
        };
        let (mut reader, mut effects) = (Reader::new(encoded), Vec::new());
        while !reader.rest().is_empty() {
            let space = optional(&mut reader, Reader::uint)?.map_or(request.space, SpaceId);
            let new = optional(&mut reader, |reader| match reader.peek()? {
                Token::Bool(true) => reader.skip(1).and(offered.ok_or(Malformed)),
                _ => reader.array_value(),
            })?;
            let old = optional(&mut reader, |reader| old_tuple(reader, new.unwrap_or_default()))?;
            effects.push(TupleEffect { space, old: old.map(Encoded::Owned), new });
        }
        Ok(effects)
    }
}

fn optional<'a, T>(
    reader: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Option<T>, Malformed> {
    match reader.peek()? {
        Token::Nil => reader.skip(1).map(|()| None),
        _ => read(reader).map(Some),
    }
}

fn old_tuple(reader: &mut Reader, new: &[u8]) -> Result<Vec<u8>, Malformed> {
    let (head, tail): (usize, usize) = (reader.uint()?, reader.uint()?);
    let (head, tail) = new.get(..head).zip(new.len().checked_sub(tail)).ok_or(Malformed)?;
    let old = [head, reader.blob()?, &new[tail..]].concat();
    let is_whole = Reader::new(&old).array_value()?.len() == old.len();
    is_whole.then_some(old).ok_or(Malformed)
}

impl Header {
    const HAS_EFFECTS: u64 = 0x04;
    const IS_OPTED_OUT: u64 = 0x08;

    #[inline]
    pub fn recorded(&self) -> Recorded {
        match self.schema_version & (Self::HAS_EFFECTS | Self::IS_OPTED_OUT) {
            Self::HAS_EFFECTS => Recorded::Effects,
            Self::IS_OPTED_OUT => Recorded::OptedOut,
            _ => Recorded::Nothing,
        }
    }

    #[inline]
    pub fn recording(self, recorded: Recorded) -> Self {
        let mark = match recorded {
            Recorded::Nothing => 0,
            Recorded::Effects => Self::HAS_EFFECTS,
            Recorded::OptedOut => Self::IS_OPTED_OUT,
        };
        let others = self.schema_version & !(Self::HAS_EFFECTS | Self::IS_OPTED_OUT);
        Self { schema_version: others | mark, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::msgpack::encoded;
    use crate::proto::{Kind, Write};

    const SPACE: SpaceId = SpaceId(512);

    fn tuple(random: &mut fastrand::Rng) -> Vec<u8> {
        let len = random.choice([0, 1, 7, 8, 9, 40, 300]).unwrap();
        let mut text = vec![b'a'; len];
        text.get_mut(random.usize(..=len)).into_iter().for_each(|byte| *byte = b'b');
        encoded(|out| out.array(2).uint(random.u8(..2)).str(text))
    }

    fn logged(request: &Dml, effects: &[TupleEffect]) -> (Vec<u8>, usize) {
        let mut body = Vec::new();
        request.encode_body(&mut body);
        let plain = body.len();
        let fill = |writer: &mut EffectsWriter| effects.iter().for_each(|it| writer.push(it));
        EffectsWriter::attach(&mut body, 0, Some(request), fill);
        (body, plain)
    }

    #[test]
    fn effects_survive_encoding_and_come_off_without_a_trace() {
        let (mut random, header) =
            (fastrand::Rng::with_seed(1), Header::of(Kind::REPLACE).recording(Recorded::Effects));
        for _ in 0..2000 {
            let tuples = [(); 3].map(|()| tuple(&mut random));
            let request =
                Dml { space: SPACE, write: Write::Replace { tuple: tuples[0][..].into() } };
            let effects = Vec::from_iter((0..random.u8(..4)).map(|_| TupleEffect {
                space: SpaceId(SPACE.0 + random.u32(..2)),
                old: tuples.get(random.usize(..4)).map(|it| it[..].into()),
                new: tuples.get(random.usize(..4)).map(|it| &it[..]),
            }));
            let (body, _) = logged(&request, &effects);
            let (row, mut plain, mut sent) =
                (RowRef { header: &header, body: &body }, Vec::new(), Vec::new());
            assert_eq!(Dml::decode(Kind::REPLACE, &body).as_ref(), Ok(&request));
            assert_eq!(row.effects(&request), Ok(effects));
            request.encode_body(&mut plain);
            row.put_request(&mut sent);
            assert_eq!(sent, plain);
        }
    }

    #[test]
    fn an_old_tuple_takes_only_the_bytes_in_which_it_differs() {
        let with = |count: u8| -> Vec<u8> {
            encoded(|out| out.array(3).str([b'a'; 100]).uint(count).str([b'z'; 100]))
        };
        let (old, new) = (with(1), with(2));
        let request = Dml { space: SPACE, write: Write::Replace { tuple: new[..].into() } };
        let effect = TupleEffect { space: SPACE, old: Some(old.into()), new: Some(&new) };
        let (body, plain) = logged(&request, &[effect]);
        assert_eq!(body.len() - plain, 11);
    }

    #[test]
    fn damaged_effects_are_an_error() {
        let header = Header::of(Kind::DELETE).recording(Recorded::Effects);
        let request = Dml::delete(SPACE, vec![0x91, 1].into());
        for damaged in [
            &[0xc0, 0xc3, 0xc0][..],
            &[0xc0, 0xc0, 1, 0, 0xc4, 0],
            &[0xc0, 0xc0, 0, 0, 0xc4, 1, 0x92],
        ] {
            let mut body = Vec::new();
            request.encode_body(&mut body);
            msgpack::extend_map(0, &mut body).uint(key::EFFECTS).bin(damaged);
            let row = RowRef { header: &header, body: &body };
            assert_eq!(row.effects(&request), Err(Malformed), "{damaged:x?}");
        }
    }
}
