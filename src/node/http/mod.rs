//! The HTTP routes: metrics, health checks and the status page. None of them changes anything.

mod health;
mod metrics;
mod survey;

use std::io;
use std::net::TcpListener;
use std::time::Duration;

use actix_web::dev::ServerHandle;
use actix_web::http::{StatusCode, header};
use actix_web::middleware::DefaultHeaders;
use actix_web::web::{self, Data};
use actix_web::{App, FromRequest, Handler, HttpResponse, HttpServer, Resource, Responder, Scope};
use futures_util::FutureExt;

use super::Handle;
use crate::actors::manager::Describe;
use crate::actors::session::descriptors;
use crate::actors::sharder::DescribeRole;
use crate::actors::store::DescribeSpaces;
use crate::proto::status::Listen;
use crate::replication::overview::Answer;
use crate::txn::SpaceSize;
use crate::typed::{Error, ErrorKind, Result};

pub use survey::LastSurvey;

/// The page is one response, so that it works under any path and behind any proxy.
const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style nonce=\"NONCE\">\n",
    include_str!("page/style.css"),
    "</style>\n<script nonce=\"NONCE\">\n",
    include_str!("page/elements.js"),
    include_str!("page/members.js"),
    include_str!("page/main.js"),
    "</script>\n",
);
const ROUTES: &str = "/, /status.json, /metrics, /health/live, /health/ready and /health/writable";
/// A busy node gets this long to answer.
const TIMEOUT: Duration = Duration::from_secs(5);

impl Handle {
    /// The routes of the `http_listen` option, for an actix-web application to mount under `path`: a status
    /// page, `/metrics`, and `/health/live`, `/ready` and `/writable`. They ask for no login, and show no tuple or password.
    ///
    /// It takes the feature `http`.
    ///
    /// ```
    /// # fn example(db: lycosa::Handle) {
    /// let app = actix_web::App::new().service(db.http_scope("/lycosa"));
    /// # }
    /// ```
    pub fn http_scope(&self, path: &str) -> Scope {
        let headers = DefaultHeaders::new()
            .add((header::CACHE_CONTROL, "no-store"))
            .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"));
        let routes = web::scope("")
            .wrap(headers)
            .service(resource(&["", "/"], page))
            .service(resource(&["/status.json"], status))
            .service(resource(&["/metrics"], metrics))
            .service(resource(&["/health/live"], async |db: Data<Self>| decision(db.check_live())))
            .service(resource(&["/health/ready"], async |db: Data<Self>| {
                decision(db.check_ready().await)
            }))
            .service(resource(&["/health/writable"], async |db: Data<Self>| {
                decision(db.check_writable().await)
            }));
        web::scope(path.trim_end_matches('/')).app_data(Data::new(self.clone())).service(routes)
    }

    async fn inspect(&self) -> Result<(Answer, Vec<SpaceSize>)> {
        self.promptly(async {
            let (store, spaces) = self.0.store.send(DescribeSpaces).await.ok()?;
            let info = self.0.manager.send(Describe(store)).await.ok()?;
            let vshard = match info.sharding {
                Some(_) => self.0.sharder.send(DescribeRole).await.ok()?,
                None => Default::default(),
            };
            let address =
                info.listen.as_ref().and_then(Listen::first).unwrap_or("this node".into());
            Some((Answer { address, info, vshard, age: None }, spaces))
        })
        .await
    }

    async fn promptly<T>(&self, ask: impl Future<Output = Option<T>>) -> Result<T> {
        let late = |_| {
            Error::new(
                ErrorKind::Unavailable,
                format!("the node is too busy to answer within {TIMEOUT:?}"),
            )
        };
        tokio::time::timeout(TIMEOUT, self.while_running(ask)).await.map_err(late)?
    }
}

fn resource<F, Arguments>(paths: &[&str], handler: F) -> Resource
where
    F: Handler<Arguments, Output: Responder + 'static>,
    Arguments: FromRequest + 'static,
{
    web::resource(paths.to_vec()).get(handler.clone()).head(handler)
}

fn text(status: StatusCode, line: impl std::fmt::Display) -> HttpResponse {
    HttpResponse::build(status).content_type("text/plain; charset=utf-8").body(format!("{line}\n"))
}

fn unavailable(cause: Error) -> HttpResponse {
    text(StatusCode::SERVICE_UNAVAILABLE, cause)
}

fn decision(checked: Result<()>) -> HttpResponse {
    checked.map_or_else(unavailable, |()| text(StatusCode::OK, "ok"))
}

/// Its script sets names as text only. Should that ever slip, the policy lets no other script run.
async fn page() -> HttpResponse {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let policy = format!(
        "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    );
    HttpResponse::Ok()
        .content_type("text/html; charset=utf-8")
        .insert_header((header::CONTENT_SECURITY_POLICY, policy))
        .body(PAGE.replace("NONCE", &nonce))
}

async fn status(db: Data<Handle>) -> HttpResponse {
    let report = db.0.last_survey.report(&db).await;
    report.map_or_else(unavailable, |report| {
        HttpResponse::Ok().content_type("application/json").body(report)
    })
}

async fn metrics(db: Data<Handle>) -> HttpResponse {
    let (inspected, is_ready) =
        tokio::join!(db.inspect(), db.check_ready().map(|ready| ready.is_ok()));
    inspected.map_or_else(unavailable, |(answer, spaces)| {
        HttpResponse::Ok()
            .content_type(metrics::CONTENT_TYPE)
            .body(metrics::encode(&answer, spaces, is_ready))
    })
}

/// The server of the `http_listen` option.
pub struct HttpListener {
    db: Handle,
    server: Option<ServerHandle>,
}

impl HttpListener {
    pub fn new(db: Handle) -> Self {
        Self { db, server: None }
    }

    /// Serves on a thread of its own, within the node's `System`.
    pub fn serve(&mut self, socket: TcpListener) -> io::Result<()> {
        let (db, not_found) = (self.db.clone(), async || {
            text(StatusCode::NOT_FOUND, format_args!("the routes are {ROUTES}"))
        });
        let app = move || App::new().service(db.http_scope("")).default_service(web::to(not_found));
        let server = HttpServer::new(app)
            .workers(1)
            .max_connections(descriptors::MAX_HTTP_CONNECTIONS.min(descriptors::limit() / 4))
            .disable_signals()
            .listen(socket)?
            .run();
        self.server = Some(server.handle());
        actix_rt::spawn(server);
        Ok(())
    }

    pub async fn stop(self) {
        if let Some(server) = self.server {
            server.stop(false).await;
        }
    }
}
