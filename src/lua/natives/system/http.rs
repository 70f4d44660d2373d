//! One HTTP request, on a thread and a connection of its own.
//!
//! The thread is not one of tokio's, where slow servers would hold up the work on files, and the node's stop.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{fs, io, thread};

use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, oneshot};
use tokio_rustls::rustls;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Error, Proxy, http};

use super::{MAX_TRANSFER, await_commits, off_thread};
use crate::lua::failure::Result;
use crate::lua::fibers::wait;
use crate::lua::natives::{Bytes, Natives, Timeout};

/// Further requests wait for their turn, which counts towards their timeouts.
const MAX_THREADS: usize = 512;
const MAX_REDIRECTS: u32 = 30;

#[derive(Deserialize)]
struct Request {
    method: String,
    url: String,
    headers: Vec<(String, Bytes)>,
    body: Option<Bytes>,
    #[serde(default)]
    timeout: Timeout,
    follows_redirects: bool,
    /// Without it the environment decides. An empty one means none.
    proxy: Option<String>,
    tls: Tls,
}

#[derive(Clone, Deserialize)]
struct Tls {
    verifies: bool,
    ca_file: Option<PathBuf>,
    ca_path: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Response {
        status: u16,
        minor_version: u8,
        headers: Vec<(String, Bytes)>,
        body: Bytes,
    },
    /// No response has come. The status is the one that Tarantool makes up for this cause.
    Unanswered {
        status: u16,
        reason: &'static str,
    },
    Failed {
        problem: String,
    },
}

impl Outcome {
    const TIMED_OUT: Self = Self::Unanswered { status: 408, reason: "Timeout was reached" };
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        use io::ErrorKind::*;
        const UNREACHABLE: (u16, &str) = (595, "Couldn't connect to server");
        const UNKNOWN_HOST: (u16, &str) = (595, "Couldn't resolve host name");
        let is_distrusted = |cause: &io::Error| {
            let cause = cause.get_ref().and_then(|inner| inner.downcast_ref());
            matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
        };
        let (status, reason) = match &error {
            Error::Timeout(_) => return Self::TIMED_OUT,
            Error::HostNotFound => UNKNOWN_HOST,
            Error::ConnectionFailed => UNREACHABLE,
            Error::Io(cause) => match cause.kind() {
                TimedOut => return Self::TIMED_OUT,
                ConnectionRefused | HostUnreachable | NetworkUnreachable | AddrNotAvailable => {
                    UNREACHABLE
                }
                UnexpectedEof => (444, "Server returned nothing (no headers, no data)"),
                _ if is_distrusted(cause) => {
                    (495, "SSL peer certificate or SSH remote key was not OK")
                }
                // The standard library gives a failed lookup no kind of its own.
                _ if cause.to_string().starts_with("failed to lookup") => UNKNOWN_HOST,
                _ => return Self::Failed { problem: cause.to_string() },
            },
            _ => return Self::Failed { problem: error.to_string() },
        };
        Self::Unanswered { status, reason }
    }
}

fn roots(found: rustls_native_certs::CertificateResult) -> RootCerts {
    found.certs.iter().map(|der| Certificate::from_der(der).to_owned()).into()
}

fn identity(cert_file: &Path, key_file: &Path) -> Result<ClientCert, Error> {
    let pem = fs::read(cert_file)?;
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let key = PrivateKey::from_pem(&fs::read(key_file)?)?;
    Ok(ClientCert::new_with_certs(&Vec::from_iter(certificates), key))
}

impl Tls {
    /// It reads files.
    fn config(&self) -> Result<TlsConfig, Error> {
        static SYSTEM: LazyLock<RootCerts> =
            LazyLock::new(|| roots(rustls_native_certs::load_native_certs()));
        let roots = match (self.ca_file.as_deref(), self.ca_path.as_deref()) {
            (None, None) => SYSTEM.clone(),
            (file, directory) => roots(rustls_native_certs::load_certs_from_paths(file, directory)),
        };
        let own = self.cert_file.as_ref();
        let own = own.map(|file| identity(file, self.key_file.as_ref().unwrap_or(file)));
        #[expect(deprecated, reason = "it is the provider that the node's own TLS has")]
        let provider = rustls::crypto::ring::default_provider();
        Ok(TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(roots)
            .client_cert(own.transpose()?)
            .disable_verification(!self.verifies)
            .build())
    }
}

impl Request {
    fn agent(&self, tls: TlsConfig) -> Result<Agent, Error> {
        let proxy = match self.proxy.as_deref() {
            None => Proxy::try_from_env(),
            Some("") => None,
            Some(address) => Some(Proxy::new(address)?),
        };
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .allow_non_standard_methods(true)
            .user_agent("")
            .max_redirects(if self.follows_redirects { MAX_REDIRECTS } else { 0 })
            .timeout_global(self.timeout.0)
            .proxy(proxy)
            .tls_config(tls);
        Ok(config.build().new_agent())
    }

    fn run(self, agent: &Agent) -> Result<Outcome, Error> {
        let mut head = http::Request::builder().method(self.method.as_str()).uri(self.url);
        for (name, value) in self.headers {
            head = head.header(name, value.into_vec());
        }
        let (head, body) = match self.body {
            Some(body) => agent.run(head.body(body.into_vec())?),
            None => agent.run(head.body(())?),
        }?
        .into_parts();
        let headers = head.headers.iter();
        let headers =
            headers.map(|(name, value)| (name.to_string(), value.as_bytes().to_vec().into()));
        Ok(Outcome::Response {
            status: head.status.as_u16(),
            minor_version: (head.version != http::Version::HTTP_10).into(),
            headers: headers.collect(),
            body: body.into_with_config().limit(MAX_TRANSFER as u64).read_to_vec()?.into(),
        })
    }
}

fn perform(request: Request, threads: &Arc<Semaphore>) -> Result<Outcome> {
    let tls = request.tls.clone();
    let tls = off_thread(move || io::Result::Ok(tls.config()))?;
    let agent = match tls.and_then(|tls| request.agent(tls)) {
        Ok(agent) => agent,
        Err(error) => return Ok(Outcome::Failed { problem: error.to_string() }),
    };
    await_commits()?;
    let (timeout, worker) = (request.timeout.0, agent.clone());
    let exchange = async {
        let permit = threads.clone().acquire_owned().await;
        let (answer, answered) = oneshot::channel();
        thread::Builder::new().name("lua-http".into()).spawn(move || {
            _ = answer.send(request.run(&worker).unwrap_or_else(Outcome::from));
            drop(permit);
        })?;
        answered.await.map_err(io::Error::other)
    };
    let outcome = wait(exchange, timeout);
    // This frees the thread of a fiber that has been cancelled.
    agent.shutdown();
    Ok(outcome?.transpose()?.unwrap_or(Outcome::TIMED_OUT))
}

pub fn register(natives: &mut Natives) {
    let threads = Arc::new(Semaphore::new(MAX_THREADS));
    natives.plain("http_request", move |request: Request| perform(request, &threads));
}
