//! Lua on a node: calls, fibers, triggers, limits, and the commands that run scripts.

mod calls;
mod command;
mod commits;
mod comparison;
mod constraints;
mod limits;
mod sandbox;
mod their_suites;
mod triggers;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::support::client::{CALL, Refusal};
use crate::support::*;

/// Gives a user whose password is its name, and a connection of that user. `grants` is Lua.
fn user_with(server: &Server, name: &str, grants: &str) -> Client {
    server.client().eval(&format!(
        "box.schema.user.create('{name}', {{password = '{name}'}})
         local function grant(...) box.schema.user.grant('{name}', ...) end
         {grants}"
    ));
    let mut client = Client::connect(&server.address).unwrap();
    client.log_in(name, name).unwrap();
    client
}

#[track_caller]
fn assert_refused(outcome: Result<Json, Refusal>, code: u64, text: &str) {
    let (found, message) = outcome.unwrap_err();
    assert_has(&message, text);
    assert_eq!(found, code, "{message}");
}

/// Makes a link named `tarantool` to the binary.
fn link_in(folder: &Path) -> PathBuf {
    let link = folder.join("tarantool");
    symlink(env!("CARGO_BIN_EXE_lycosa"), &link).unwrap();
    link
}

fn call_body(function: &str, arguments: Json) -> (u32, Json) {
    (CALL, json!({"34": function, "33": arguments}))
}
