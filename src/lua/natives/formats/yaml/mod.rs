//! YAML as a flat list of nodes. The Lua side makes the list of a value and the value of a list, so an alias is never
//! expanded.
//!
//! In Tarantool's YAML `\xFF` is a byte, and in the library's a character. Both directions translate it.

mod emit;
mod parse;

use serde::{Deserialize, Serialize};

use crate::lua::natives::{Bytes, Natives};

/// The library's work for a token grows with the depth.
const MAX_DEPTH: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// This is a scalar without quotes, if its text allows that.
    Plain,
    Quoted,
    Literal,
    Binary,
    Alias,
    Sequence,
    FlowSequence,
    SequenceEnd,
    Mapping,
    FlowMapping,
    MappingEnd,
}

#[derive(Debug, Serialize, Deserialize)]
struct Node {
    kind: Kind,
    text: Option<Bytes>,
    /// This is the name of one of YAML's own types.
    tag: Option<String>,
    anchor: Option<String>,
}

/// This is the handle and the prefix of a `%TAG` directive.
type Tag = (String, String);

pub fn register(natives: &mut Natives) {
    natives.plain("yaml_emit", emit::document);
    natives.plain("yaml_parse", |text: Bytes| parse::nodes(&text));
    natives.plain("yaml_tags", |text: Bytes| parse::tags(&text));
}
