//! A node that is built without the feature `lua`.

use tokio::sync::mpsc::UnboundedSender;

use super::error::Cause;
use crate::actors::session::Handles;
use crate::actors::store::Callees;
use crate::config::Config;
use crate::txn::scripts::LazyScripts;
use crate::typed::Hooks;

pub struct Script;

pub fn script_of(_: &Config, _: &mut Hooks) -> Result<Script, Cause> {
    Ok(Script)
}

pub fn start(_: Script, _: Handles, _: Callees, _: UnboundedSender<Cause>) -> LazyScripts {
    LazyScripts::default()
}
