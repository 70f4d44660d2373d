//! The natives of the modules that only compute: numbers, times, digests and text.

mod datetime;
mod decimal;
mod digest;
mod json;
mod unicode;
mod yaml;

use super::Natives;
use crate::lua::failure::Failure;

/// Text can be far longer than the value that it shows, and Lua's own limit does not count it until it is whole.
const MAX_TEXT_LEN: usize = 256 << 20;

pub fn register(natives: &mut Natives) {
    datetime::register(natives);
    decimal::register(natives);
    digest::register(natives);
    json::register(natives);
    unicode::register(natives);
    yaml::register(natives);
}

fn text_is_too_long() -> Failure {
    format!("a text may take {MAX_TEXT_LEN} bytes; encode the value in parts").into()
}
