//! When a node writes the users, roles and rights of its option `credentials`, and its `replicaset_name`.

use std::time::{Duration, Instant};

use itertools::Itertools;
use tracing::{error, info};

use super::commits::Waiter;
use super::data::Data;
use crate::config::Config;
use crate::proto::UserId;
use crate::typed::schema::Declared;

/// A declaration that the log has refused is made again no sooner than this.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A node whose options declare nothing has none.
#[derive(Default)]
pub struct Declaration {
    /// This is `None` until it has been made, and again once the node has been read-only.
    last: Option<Attempt>,
}

struct Attempt {
    time: Instant,
    /// If this count moves, it may have been undone.
    rollbacks: u64,
    /// A later schema may have an object that a right is waiting for.
    edition: u64,
}

impl Declaration {
    pub fn of(config: &Config) -> Option<Self> {
        (!config.credentials.is_empty() || config.replicaset_name.is_some()).then(Self::default)
    }
}

impl Data {
    /// The options have changed.
    pub(super) fn renew_declaration(&mut self) {
        self.declaration = Declaration::of(&self.env.config());
        self.env.resources().meters.credentials_failure.set(None);
    }

    #[inline]
    pub(super) fn declare_credentials(&mut self) {
        if self.declaration.is_some() {
            self.review_declaration();
        }
    }

    fn review_declaration(&mut self) {
        let is_busy = self.is_suspended || self.is_closed || self.database.limbo().is_undoing();
        let (is_writable, edition) = (self.origin().is_ok(), self.database.schema_edition());
        let rollbacks = self.rollbacks.of_data + self.rollbacks.of_queue;
        let Some(Declaration { last }) = &mut self.declaration else { return };
        last.take_if(|_| !is_writable);
        let is_first = match last {
            _ if is_busy || !is_writable => return,
            None => true,
            Some(last) if last.rollbacks != rollbacks => {
                if self.env.now() < last.time + RETRY_INTERVAL {
                    return;
                }
                true
            }
            Some(last) if last.edition != edition => false,
            Some(_) => return,
        };
        let (config, before) = (self.env.config(), self.author().vclock.clone());
        let declared = self.transact(UserId::ADMIN, "the declaration", |it| {
            it.declare_credentials(&config, is_first)
        });
        let (failure, meter) = (
            declared.as_ref().err().map(ToString::to_string),
            &self.env.resources().meters.credentials_failure,
        );
        // What has failed may be a revocation, which only a whole declaration makes.
        if is_first || failure.is_some() {
            meter.set(failure.clone());
        }
        if let Some(cause) = failure.filter(|_| is_first) {
            error!(
                "cannot apply the option credentials: {cause}; mend that, then reload or restart"
            );
        }
        let Declared { missing, revoked } = declared.unwrap_or_default();
        revoked
            .iter()
            .for_each(|right| info!("revoked {right}, which the option credentials has no longer"));
        if is_first && !missing.is_empty() {
            let names = missing.iter().map(|it| format!("{} {:?}", it.kind, it.name)).unique();
            info!(
                "credentials has rights on what does not exist yet, which follow when it does: {}",
                { names }.join(", ")
            );
        }
        let last = Some(Attempt {
            time: self.env.now(),
            rollbacks,
            edition: self.database.schema_edition(),
        });
        self.declaration = Some(Declaration { last });
        if *self.author().vclock != before {
            self.append(Waiter::Nobody);
        }
    }
}
