//! What `/health/live`, `/health/ready` and `/health/writable` check.

use std::time::Instant;

use futures_util::FutureExt;

use crate::actors::sharder::DescribeRole;
use crate::actors::store::HealthCheck;
use crate::node::{Handle, Role};
use crate::proto::status::NodeState;
use crate::typed::{Error, ErrorKind, Result};

fn unavailable(cause: String) -> Result<()> {
    Err(Error::new(ErrorKind::Unavailable, cause))
}

impl Handle {
    pub(super) fn check_live(&self) -> Result<()> {
        if self.status().role == Role::Stopped { Err(self.stopped()) } else { Ok(()) }
    }

    /// A replica whose master is only down stays ready, or one failure would take all reads away. So does
    /// a router that has lost only some of its storages.
    pub(super) async fn check_ready(&self) -> Result<()> {
        let status = self.0.events.borrow().state.status.clone();
        match status {
            NodeState::Running => {}
            NodeState::Orphan if self.0.config.borrow().read_only => {
                let problem = self.why_stale().unwrap_or("it has not caught up with its peers");
                return unavailable(format!(
                    "it is an orphan: {problem}; `lycosa status` says why"
                ));
            }
            _ => return self.check_role(),
        }
        self.check_store()?;
        let is_router = self.0.config.borrow().is_router;
        let mut problem = None;
        if self.check_role().is_err() {
            self.check_log()?;
            problem = self.why_stale();
        }
        if problem.is_none() && is_router && !self.reaches_a_storage().await? {
            problem = Some("it reaches no storage");
        }
        problem
            .map_or(Ok(()), |problem| unavailable(format!("{problem}; `lycosa status` says why")))
    }

    /// Why a read-only node will not catch up by itself. A link's own text may quote a tuple.
    fn why_stale(&self) -> Option<&'static str> {
        if self.stranded().now_or_never().is_some() {
            return Some("it follows no peer, and cannot mend that itself");
        }
        let report = self.0.links.borrow().clone();
        let states = || report.links.iter().map(|link| &link.state);
        let is_refused =
            states().filter_map(|state| state.error()).any(|error| error.code.refuses_user());
        if is_refused && !states().any(|state| state.is_working()) {
            return Some("its peers refuse its login");
        }
        let has_peers = self.0.events.borrow().membership.members.len() > 1;
        (has_peers && report.links.is_empty() && !report.will_rejoin).then_some("it follows nobody")
    }

    async fn reaches_a_storage(&self) -> Result<bool> {
        let info = self.promptly(async { self.0.sharder.send(DescribeRole).await.ok() }).await?;
        let mut sets = info["replicasets"].as_object().into_iter().flatten();
        Ok(sets.any(|(_, set)| {
            ["master", "replica"].iter().any(|member| set[member]["status"] == "available")
        }))
    }

    pub(super) async fn check_writable(&self) -> Result<()> {
        self.check_role()?;
        self.check_log()?;
        self.check_store()?;
        let health = self.promptly(async { self.0.store.send(HealthCheck).await.ok() }).await?;
        match health.is_memory_full {
            true => unavailable("memtx_memory is full; raise it, or delete tuples".into()),
            false => Ok(()),
        }
    }

    fn check_log(&self) -> Result<()> {
        if let Some(stall) = self.0.meters.wal_busy.stall(Instant::now()) {
            return unavailable(format!(
                "a write to its log has hung for {stall:.0?}; check the disk"
            ));
        }
        let failure = self.0.meters.wal_failure.get();
        failure.map_or(Ok(()), |cause| unavailable(format!("it cannot write its log: {cause}")))
    }

    fn check_store(&self) -> Result<()> {
        let stall = self.0.meters.store_busy.stall(Instant::now());
        stall.map_or(Ok(()), |stall| {
            unavailable(format!("it has served no request for {stall:.0?}"))
        })
    }

    fn check_role(&self) -> Result<()> {
        match self.status().role {
            Role::Writable => Ok(()),
            Role::ReadOnly { reason } => {
                Err(Error::new(ErrorKind::ReadOnly, format!("read-only: {reason}")))
            }
            Role::Loading { activity } => {
                Err(Error::new(ErrorKind::Unavailable, format!("loading: {activity}")))
            }
            Role::Stopped => Err(self.stopped()),
        }
    }
}
