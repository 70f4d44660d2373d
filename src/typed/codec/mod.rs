//! Rust values as tuples, keys and field values.
//!
//! `rmp-serde` does the values. The outermost level differs from what it offers: a row is an array
//! though the structs within it are maps, and it may have more or fewer fields than its Rust type.

mod fields;
mod native;
mod read;
mod write;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Result};
use crate::proto::check_values;
use crate::proto::msgpack::{self, Preview, Reader};
use crate::storage::schema::FieldDef;

pub use fields::{Kind, Placed, Row, is_same};
pub use native::{native_key, native_operations};

fn unencodable(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Encoding, format!("cannot encode a value: {problem}"))
}

/// Gives the crate and the name of a type, without its modules and parameters.
pub fn name_of<T: ?Sized>() -> (&'static str, &'static str) {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    (path.split("::").next().unwrap_or(path), path.rsplit("::").next().unwrap_or(path))
}

/// A host's values are held to the rules for a client's, since a peer would refuse others.
pub fn checked(bytes: Vec<u8>) -> Result<Vec<u8>> {
    match Reader::new(&bytes).value() {
        Ok(value) if value.len() == bytes.len() => check_values(&bytes)?,
        _ => return Err(unencodable("it has another number of items than it announced")),
    }
    Ok(bytes)
}

pub fn encode_value(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    checked(rmp_serde::to_vec_named(value).map_err(unencodable)?)
}

pub fn encode_row(row: &(impl Serialize + ?Sized)) -> Result<Row> {
    let Row { tuple, kind } = row.serialize(write::Row::default()).map_err(unencodable)?;
    Ok(Row { tuple: checked(tuple)?, kind })
}

/// Encodes a row whose fields stay in their order.
pub fn encode_list(values: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    encode_row(values).map(|row| row.tuple)
}

/// A Rust tuple or a sequence gives the parts. Any other value is the only part.
#[inline]
pub fn encode_key(key: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    const ARRAY_OF_ONE: u8 = 0x91;
    let mut bytes = Vec::with_capacity(64);
    bytes.push(ARRAY_OF_ONE);
    rmp_serde::encode::write_named(&mut bytes, key).map_err(unencodable)?;
    if Reader::new(&bytes[1..]).array().is_ok() {
        bytes.remove(0);
    }
    Ok(bytes)
}

/// A nil that its field's type does not take counts as absent, so that `#[serde(default)]` applies.
#[inline]
pub fn decode_row<'a, T: Deserialize<'a>>(tuple: &'a [u8], format: &[FieldDef]) -> Result<T> {
    let mut refused = Vec::new();
    loop {
        let pending = &std::cell::Cell::new(None);
        let decoded = T::deserialize(read::Row { tuple, format, refused: &refused, pending });
        match pending.get().filter(|offer| decoded.is_err() && !refused.contains(offer)) {
            Some(offer) => refused.push(offer),
            None => return decoded.map_err(|problem| undecodable::<T>(tuple, problem)),
        }
    }
}

pub fn decode_value<'a, T: Deserialize<'a>>(value: &'a [u8]) -> Result<T> {
    let decoded = match native::Extension::of(value) {
        Some(extension) => T::deserialize(extension),
        None => msgpack::deserialize(value),
    };
    decoded.map_err(|problem| undecodable::<T>(value, problem))
}

/// Decodes the first of a call's results.
pub fn decode_first<'a, T: Deserialize<'a>>(results: &'a [u8]) -> Result<T> {
    decode_value(msgpack::items(results).next().unwrap_or(msgpack::NIL))
}

#[cold]
fn undecodable<T>(value: &[u8], problem: rmp_serde::decode::Error) -> Error {
    let (value, name) = (Preview(value), std::any::type_name::<T>());
    Error::new(ErrorKind::Encoding, format!("cannot read {value} as {name}: {problem}"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value as Json, json};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Inner {
        depth: u8,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Outer {
        id: i64,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        inner: Option<Inner>,
        #[serde(default)]
        count: u32,
    }

    fn read<T: serde::de::DeserializeOwned>(tuple: Json) -> Result<T> {
        decode_row(&msgpack::serialize(&tuple), &[])
    }

    #[test]
    fn a_row_is_an_array_whose_fields_keep_their_places_and_whose_structs_are_maps() {
        let row = Outer { id: 1, note: None, inner: Some(Inner { depth: 2 }), count: 3 };
        let tuple = json!([1, null, {"depth": 2}, 3]);
        assert_eq!(encode_list(&row).unwrap(), msgpack::serialize(&tuple));
        assert_eq!(read::<Outer>(tuple.clone()).unwrap(), row);
        assert_eq!(encode_list(&tuple).unwrap(), msgpack::serialize(&tuple));
        assert_eq!(read::<Json>(tuple.clone()).unwrap(), tuple);
    }

    #[test]
    fn further_fields_are_ignored_and_absent_ones_are_none_or_default() {
        assert_eq!(
            read::<Outer>(json!([1])).unwrap(),
            Outer { id: 1, note: None, inner: None, count: 0 }
        );
        assert_eq!(read::<Inner>(json!([1, "new", [2]])).unwrap(), Inner { depth: 1 });
        assert_eq!(read::<(u8, Option<u8>)>(json!([1, 2, 3])).unwrap(), (1, Some(2)));
        assert_eq!(read::<(u8, Option<u8>)>(json!([1])).unwrap(), (1, None));
    }

    #[test]
    fn a_misfit_names_its_field() {
        let problem = |tuple| read::<Outer>(tuple).unwrap_err().to_string();
        assert!(problem(json!([1, 5])).contains("field 2"), "{}", problem(json!([1, 5])));
        assert!(problem(json!([])).contains("missing field `id`"));
    }

    #[test]
    fn what_has_no_order_of_fields_is_no_row() {
        for row in [encode_list(&BTreeMap::from([("id", 1)])), encode_list(&5), encode_list("text")]
        {
            assert_eq!(row.unwrap_err().kind(), ErrorKind::Encoding);
        }
    }

    #[test]
    fn a_lone_value_is_a_key_of_one_part() {
        assert_eq!(encode_key(&7).unwrap(), [0x91, 7]);
        assert_eq!(encode_key(&(7,)).unwrap(), [0x91, 7]);
        assert_eq!(encode_key(&(7, "a")).unwrap(), [0x92, 7, 0xa1, b'a']);
    }
}
