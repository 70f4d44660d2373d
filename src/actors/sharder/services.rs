//! Running a master's services, and telling how they do.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use tokio::time::sleep;
use tracing::warn;

use super::master::Master;

/// The pauses of a service that has work left double from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

#[derive(Default, Clone, Serialize)]
pub struct Service {
    /// How many tasks do this work now.
    running: u32,
    /// This counts since the node started.
    starts: u64,
    /// What holds it up, with the remedy.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Default)]
pub struct Services(RefCell<BTreeMap<&'static str, Service>>);

/// A service runs as long as this lives.
pub struct Running<'a> {
    services: &'a Services,
    name: &'static str,
    pause: Duration,
}

impl Services {
    pub fn start(&self, name: &'static str) -> Running<'_> {
        self.with(name, |service| {
            (service.running, service.starts) = (service.running + 1, service.starts + 1)
        });
        Running { services: self, name, pause: Duration::ZERO }
    }

    fn with(&self, name: &'static str, change: impl FnOnce(&mut Service)) {
        change(self.0.borrow_mut().entry(name).or_default());
    }

    pub fn running(&self) -> BTreeMap<&'static str, Service> {
        let mut services = self.0.borrow().clone();
        services.retain(|_, service| service.running > 0);
        services
    }

    pub fn troubles(&self) -> Vec<String> {
        self.0.borrow().values().filter_map(|service| service.error.clone()).collect()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.services.with(self.name, |service| {
            (service.running, service.error) = (service.running - 1, None)
        });
    }
}

impl Running<'_> {
    pub fn report(&self, trouble: Option<String>) {
        self.services.with(self.name, |service| {
            if let Some(trouble) = trouble.as_ref().filter(|_| service.error != trouble) {
                warn!("{trouble}");
            }
            service.error = trouble;
        });
    }

    pub fn succeed(&mut self) {
        self.pause = Duration::ZERO;
        self.report(None);
    }

    /// Most troubles pass within a moment, so one is told only once the pauses have grown.
    pub async fn retry(&mut self, trouble: Option<String>) {
        let [shortest, longest] = PAUSES;
        self.pause = (2 * self.pause).clamp(shortest, longest);
        self.report(trouble.filter(|_| self.pause == longest));
        sleep(self.pause).await;
    }
}

/// How one round of a service has ended.
pub enum Round {
    Done,
    /// The service is to run again. The text says what holds it up, if that is unusual.
    Again(Option<String>),
}

impl Master {
    /// Makes a round after each change of `_bucket` or of the marks, and goes on while work is left.
    pub(super) async fn watch_buckets(&self, name: &'static str, round: impl AsyncFn() -> Round) {
        let (mut service, mut bucket_view, mut marks) =
            (self.services.start(name), self.node.bucket_view.clone(), self.marks.subscribe());
        loop {
            bucket_view.mark_unchanged();
            marks.mark_unchanged();
            match round().await {
                Round::Again(trouble) => service.retry(trouble).await,
                Round::Done => {
                    service.succeed();
                    tokio::select! {
                        Ok(()) = bucket_view.changed() => {}
                        _ = marks.changed() => {}
                    }
                }
            }
        }
    }
}
