//! The built-in functions that the Store passes on to other actors.

use serde::Deserialize;

use super::{Rights, RouterCall, StoreStatus};
use crate::config::{Config, Form};
use crate::consensus::RoleChange;
use crate::proto::comparison::{self, COMPARE, REPAIR};
use crate::proto::status::REPORTS;
use crate::proto::{Code, Error, InstanceUuid, Result, msgpack};

/// The byte strings here and in [`ManagerCall`] are encoded arguments.
pub enum Call {
    Manager(ManagerCall),
    ChangeRole(RoleChange),
    Snapshot,
    /// This begins a script's linearizable transaction.
    Linearize,
    Comparison(ComparisonCall),
    Router(RouterCall),
    /// A function of `vshard.storage`.
    Vshard {
        function: String,
        arguments: Vec<u8>,
        rights: Rights,
    },
}

pub enum ComparisonCall {
    Query(comparison::Query),
    Repair(comparison::Repair),
}

pub enum ManagerCall {
    /// This is `box.info`. The Store's part is `None` while the node loads.
    Info(Option<Box<StoreStatus>>),
    /// This gives what the other members have reported of themselves.
    Reports,
    /// This is `box.cfg`, or one of vshard's. A new `replication` list is answered once each address has been tried.
    Configure(Form, Vec<u8>),
    /// This brings the configuration as it was last read, and as it is now.
    Reload(Box<[Config; 2]>),
    /// This tries each link that has failed again. It may also end the comparing of the rows that the peers hold so far.
    Resume { accepts_divergence: bool },
    /// This may name the source, by its address, UUID or name. It is answered once the node has the new data.
    Rejoin(Option<String>),
    /// The node is to be an orphan until its links meet `replication_connect_quorum`, as after a script's new list.
    AwaitQuorum,
    /// The files that rejoins have set aside are a problem no longer.
    Acknowledge,
    /// No xlog is to be kept for this follower, until it subscribes again.
    ForgetFollower(InstanceUuid),
}

impl Call {
    /// Any other name is for the host's procedures and for scripts.
    pub fn is_built_in(function: &str) -> bool {
        let control = function.strip_prefix("box.ctl.");
        matches!(function, "box.info" | "box.cfg" | "box.snapshot" | COMPARE | REPAIR)
            || matches!(control, Some("resume" | "rejoin" | "acknowledge" | "promote" | "demote"))
            || control == Some("forget_follower")
            || function.starts_with("vshard.")
    }

    pub fn of(
        function: &str,
        arguments: &[u8],
        status: impl FnOnce() -> Option<StoreStatus>,
    ) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct ResumeOptions {
            accept_divergence: bool,
        }
        let first = msgpack::items(arguments).next().unwrap_or(msgpack::NIL);
        let usage =
            |what| Code::ILLEGAL_PARAMS.error(format!("{function} takes nothing, or {what}"));
        Ok(Self::Manager(match function {
            "box.info" if msgpack::Reader::new(first).text() == Ok(REPORTS) => ManagerCall::Reports,
            "box.info" => ManagerCall::Info(status().map(Box::new)),
            "box.cfg" => ManagerCall::Configure(Form::Box, arguments.to_vec()),
            "box.ctl.resume" => {
                let options: Option<ResumeOptions> =
                    msgpack::deserialize(first).map_err(|_| usage("{accept_divergence = true}"))?;
                ManagerCall::Resume {
                    accepts_divergence: options.unwrap_or_default().accept_divergence,
                }
            }
            "box.ctl.rejoin" => ManagerCall::Rejoin(
                msgpack::deserialize(first)
                    .map_err(|_| usage("the address, UUID or name of a peer"))?,
            ),
            "box.ctl.acknowledge" => ManagerCall::Acknowledge,
            "box.ctl.forget_follower" => ManagerCall::ForgetFollower(
                msgpack::deserialize(first)
                    .map_err(|_| Code::ILLEGAL_PARAMS.error("a follower is named by its UUID"))?,
            ),
            "box.ctl.promote" => return Ok(Self::ChangeRole(RoleChange::Promote)),
            "box.ctl.demote" => return Ok(Self::ChangeRole(RoleChange::Demote)),
            COMPARE => {
                return Ok(Self::Comparison(ComparisonCall::Query(comparison::decode(
                    function, arguments,
                )?)));
            }
            REPAIR => {
                return Ok(Self::Comparison(ComparisonCall::Repair(comparison::decode(
                    function, arguments,
                )?)));
            }
            "box.snapshot" => return Ok(Self::Snapshot),
            _ => return Err(Error::no_such_procedure(function)),
        }))
    }
}
