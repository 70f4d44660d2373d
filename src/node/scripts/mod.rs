//! Finding a node's script, and starting its runtime.

use std::fs;

use tokio::sync::mpsc::UnboundedSender;

use super::error::Cause;
use super::memory;
use crate::actors::session::Handles;
use crate::actors::store::Callees;
use crate::actors::store::scripting::NodeHost;
use crate::config::{Config, ConfigError};
use crate::lua::{Exit, Invocation};
use crate::txn::scripts::LazyScripts;
use crate::typed::Hooks;

pub type Script = Option<Invocation>;

/// This comes before the node loads, which needs the functions of indexes. A wrong path then costs no time either.
pub fn script_of(config: &Config, hooks: &mut Hooks) -> Result<Script, Cause> {
    crate::lua::serve_indexes();
    let invalid = |problem| ConfigError::Invalid { name: "app".into(), problem };
    let follows_file = config.cluster.as_ref().is_some_and(|cluster| cluster.has_code());
    let invocation = Invocation { follows_file, ..Invocation::default() };
    let (name, source) = match (&config.app, hooks.script.take()) {
        (None, None) => return Ok(follows_file.then_some(invocation)),
        (None, Some((name, source))) => (name, Some(source)),
        (Some(path), None) => {
            fs::read(path)
                .map_err(|cause| invalid(format!("cannot read {}: {cause}", path.display())))?;
            (path.display().to_string(), None)
        }
        (Some(_), Some(_)) => {
            return Err(invalid("the host has given a script too; give only one".into()).into());
        }
    };
    Ok(Some(Invocation { script: Some(name), source, ..invocation }))
}

/// The node stops for whatever is sent to `exits`.
pub fn start(
    script: Script,
    handles: Handles,
    callees: Callees,
    exits: UnboundedSender<Cause>,
) -> LazyScripts {
    let exit = move |exit| {
        _ = exits.send(match exit {
            Exit::Requested(status) => Cause::Exited(status),
            Exit::Failed(error) => Cause::Script(error),
        })
    };
    NodeHost { handles, callees, default_memory: memory::default_quota() }
        .into_scripts(script, exit)
}
