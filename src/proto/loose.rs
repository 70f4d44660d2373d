//! MessagePack as JSON values.

use serde_json::Value as Json;

use super::msgpack::{self, Preview, Reader, Token};

/// Converts a report, in which the exact types do not matter.
pub fn loosely(value: &[u8]) -> Json {
    fn convert(value: &[u8], depth: usize) -> Json {
        let key =
            |key| Reader::new(key).text().map_or_else(|_| Preview(key).to_string(), str::to_owned);
        match Reader::new(value).token() {
            _ if depth == 0 => Json::Null,
            Ok(Token::Array(_)) => {
                msgpack::items(value).map(|item| convert(item, depth - 1)).collect()
            }
            Ok(Token::Map(_)) => msgpack::pairs(value)
                .map(|(name, item)| (key(name), convert(item, depth - 1)))
                .collect(),
            Ok(Token::Str(text)) => String::from_utf8_lossy(text).into(),
            _ => msgpack::deserialize(value).unwrap_or_default(),
        }
    }
    convert(value, 16)
}
