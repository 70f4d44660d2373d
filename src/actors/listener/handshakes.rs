//! The server's side of TLS, up to the start of a Session.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio_rustls::TlsAcceptor;
use tracing::{debug, info, warn};

use crate::client::socket::{self, Plain, Socket};
use crate::config::Tls;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A peer with a wrong certificate tries again and again.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Handshakes {
    tls: Arc<Tls>,
    edition: [Option<(SystemTime, u64)>; 3],
    /// This was made from the last good version of the files.
    acceptor: TlsAcceptor,
    last_warning: Arc<Mutex<Option<Instant>>>,
}

impl Handshakes {
    pub fn load(tls: &Arc<Tls>) -> io::Result<Self> {
        let edition = tls.edition();
        let acceptor = Arc::new(tls.for_server().map_err(io::Error::other)?).into();
        Ok(Self { tls: tls.clone(), edition, acceptor, last_warning: Arc::default() })
    }

    fn current(&mut self) -> TlsAcceptor {
        if std::mem::replace(&mut self.edition, self.tls.edition()) != self.edition {
            match Self::load(&self.tls) {
                Ok(new) => {
                    info!("the TLS files have changed; new connections use them");
                    *self = new;
                }
                Err(problem) => {
                    warn!("the TLS files have changed, but the old ones stay in use: {problem}")
                }
            }
        }
        self.acceptor.clone()
    }

    pub fn next(&mut self) -> Handshake {
        Handshake { acceptor: self.current(), last_warning: self.last_warning.clone() }
    }
}

/// The handshake of one connection, which may run on another thread.
pub struct Handshake {
    acceptor: TlsAcceptor,
    last_warning: Arc<Mutex<Option<Instant>>>,
}

impl Handshake {
    /// A failure is logged.
    pub async fn run(self, plain: Plain, peer: &str) -> Option<Socket> {
        let Self { acceptor, last_warning } = self;
        let failure =
            match tokio::time::timeout(TIMEOUT, socket::accept_tls(&acceptor, plain)).await {
                Ok(Ok(socket)) => return Some(socket),
                Ok(Err(failure)) => failure,
                Err(_) => io::Error::other(format!(
                    "no TLS handshake within {TIMEOUT:?}; the client needs transport=ssl"
                )),
            };
        // A load balancer's check connects and leaves.
        let has_left =
            matches!(failure.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset);
        let mut last_warning = last_warning.lock().unwrap_or_else(PoisonError::into_inner);
        if has_left || last_warning.is_some_and(|last| last.elapsed() < WARNING_INTERVAL) {
            debug!(peer, "refused a connection: {failure}");
        } else {
            *last_warning = Some(Instant::now());
            warn!(peer, "refused a connection: {failure}");
        }
        None
    }
}
