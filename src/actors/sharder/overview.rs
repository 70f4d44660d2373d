//! The cluster on a router's status page. Asking storages that hang takes longer than a page can wait.

use std::cell::Cell;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;
use tokio::time::timeout;

use super::Sharder;
use crate::sharding::overview::Overview;

/// How long a page waits for the storages' answers, before it shows their last.
const PATIENCE: Duration = Duration::from_secs(1);
/// An older overview is not shown.
const MAX_AGE: Duration = Duration::from_secs(30);

/// What `lycosa shards` shows. It is `None` until the storages have answered, or failed to.
#[derive(Message)]
#[rtype(result = "Option<Overview>")]
pub struct DescribeCluster;

#[derive(Default)]
pub struct LastOverview {
    found: watch::Sender<Option<(Instant, Overview)>>,
    is_asking: Cell<bool>,
}

impl Handler<DescribeCluster> for Sharder {
    type Result = ResponseFuture<Option<Overview>>;

    fn handle(&mut self, _: DescribeCluster, _: &mut Context<Self>) -> Self::Result {
        let (last, mut found) = (self.last_overview.clone(), self.last_overview.found.subscribe());
        if let Ok(router) = self.router()
            && !last.is_asking.replace(true)
        {
            self.storage.spawn(async move {
                let overview = router.overview().await;
                last.found.send_replace(Some((Instant::now(), overview)));
                last.is_asking.set(false);
            });
        }
        Box::pin(async move {
            _ = timeout(PATIENCE, found.changed()).await;
            let found = found.borrow().clone();
            found.filter(|(at, _)| at.elapsed() < MAX_AGE).map(|(_, overview)| overview)
        })
    }
}
