//! What a routed call may reach.
//!
//! A router calls the storages as a user who may do anything with the data. So it must itself hold a
//! read call to reading, and an ordinary caller to the application's own spaces and functions.

use crate::proto::vshard::Mode;
use crate::proto::{Code, Error, Result};
use crate::storage::schema::is_built_in;

const READS: [&str; 7] = ["get", "select", "count", "len", "bsize", "min", "max"];
const WRITES: [&str; 6] = ["insert", "replace", "put", "update", "upsert", "delete"];

/// The space and the method, if `function` is a method of a space or of an index.
fn method_of(function: &str) -> Option<(&str, &str)> {
    let (path, method) = function.strip_prefix("box.space.")?.split_once(':')?;
    let (space, index) = path.split_once(".index.").unwrap_or((path, ""));
    // Lua would take these for further steps.
    let is_plain = |name: &str| !name.contains(['.', '[']);
    (is_plain(space) && is_plain(index)).then_some((space, method))
}

pub fn write_in_read_mode() -> Error {
    Code::ILLEGAL_PARAMS.error("A call in 'read' mode may not write; make it with callrw")
}

/// Refuses a read call that is known by its name to write.
pub fn check_mode(function: &str, mode: Mode) -> Result<()> {
    let changes_data = |(_, method)| WRITES.contains(&method) || method == "truncate";
    match mode == Mode::Read && method_of(function).is_some_and(changes_data) {
        true => Err(write_in_read_mode()),
        false => Ok(()),
    }
}

/// Checks the call of someone who lacks some right on the router itself.
pub fn check_ordinary(function: &str) -> Result<()> {
    let is_ordinary = match method_of(function) {
        Some((space, method)) => {
            !space.starts_with('_') && (READS.contains(&method) || WRITES.contains(&method))
        }
        None => !is_built_in(function),
    };
    if is_ordinary {
        return Ok(());
    }
    Err(Code::ACCESS_DENIED.error(format!(
        "Execute access to function '{function}' is denied: through a router, system spaces, \
         truncation and Tarantool's own functions take admin or the role super"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ordinary_caller_reaches_only_the_applications_rows_and_functions() {
        for function in ["box.space.kv:insert", "box.space.kv.index.by_age:min", "shop.buy"] {
            assert!(check_ordinary(function).is_ok(), "{function}");
        }
        for function in [
            "box.space._user:select",
            "box.space._user.index.name:get",
            "box.space._bucket:delete",
            "box.space[304]:select",
            "box.space.kv:truncate",
            "box.space.kv:drop",
            "box.space.kv.index.pk.x:get",
            "box.space.kv.insert",
            "box.cfg",
            "[\"box\"].cfg",
            "_G.box.cfg",
            "dostring",
            "os.exit",
            "vshard.storage.bucket_force_drop",
        ] {
            assert_eq!(check_ordinary(function).unwrap_err().code, Code::ACCESS_DENIED);
        }
    }
}
