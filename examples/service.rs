//! A web service that holds a replica in its own process.
//!
//! Reads come from that replica, writes go to the master, and every change is pushed to whoever
//! listens. Any number of instances can run against one master, lycosa or Tarantool:
//!
//! ```sh
//! cargo run --example service -- admin:secret@3301 ./service-data 127.0.0.1:8080
//! curl -N localhost:8080/changes &
//! curl -X PUT localhost:8080/spiders/1 --json '{"genus": "Lycosa", "name": "tarantula"}'
//! curl localhost:8080/spiders/1
//! curl localhost:8080/genera/Lycosa
//! ```

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::{Bytes, Data, Json, Path};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, ResponseError, delete, get, put};
use futures_util::StreamExt;
use lycosa::schema::{Schema, SpaceSchema};
use lycosa::{Change, ChangeEvent, Client, ErrorKind, Handle, Index, Node, Space, Subscription};
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Serialize, Deserialize)]
struct Spider {
    #[serde(default)]
    id: u64,
    genus: String,
    name: String,
}

const SPIDERS: Space<Spider> = Space::new("spiders");
const BY_GENUS: Index<Spider> = SPIDERS.index("genus");

/// How long a write waits for this replica to have it.
const TIMEOUT: Duration = Duration::from_secs(5);

fn schema() -> Schema {
    Schema::new().space(SpaceSchema::of(SPIDERS).primary_key(["id"]).index("genus", ["genus"]))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [master, data_dir, http] = Vec::from_iter(std::env::args().skip(1))
        .try_into()
        .map_err(|_| "usage: service USER:PASSWORD@MASTER DATA_DIR HTTP_ADDRESS")?;

    let node = Node::builder().data_dir(data_dir).replication([&master]).anonymous().start()?;
    let (replica, client) = (node.handle(), Client::connect([&master]).await?);
    client.declare(&schema()).await?;
    replica.wait_for(&client.position().await?).await?;

    let watched = replica.clone();
    let (replica, client) = (Data::new(replica), Data::new(client));
    let server = HttpServer::new(move || {
        App::new()
            .app_data(replica.clone())
            .app_data(client.clone())
            .service((show, of_genus, store, remove, changes))
    });
    let server = server.shutdown_timeout(1).bind(http)?;
    println!("serving http://{}", server.addrs()[0]);
    tokio::select! {
        served = server.run() => served?,
        // Better to be restarted than to serve stale data for good.
        failure = watched.stranded() => return Err(failure.into()),
    }
    Ok(node.stop().await?)
}

#[get("/spiders/{id}")]
async fn show(replica: Data<Handle>, id: Path<u64>) -> Reply<Option<Json<Spider>>> {
    Ok(replica.get(SPIDERS, *id)?.map(Json))
}

#[get("/genera/{genus}")]
async fn of_genus(replica: Data<Handle>, genus: Path<String>) -> Reply<Json<Vec<Spider>>> {
    Ok(Json(replica.select(BY_GENUS.matching(&*genus).limit(100))?))
}

/// The position in the reply lets any other instance wait for this write too.
#[put("/spiders/{id}")]
async fn store(
    replica: Data<Handle>,
    client: Data<Client>,
    id: Path<u64>,
    Json(spider): Json<Spider>,
) -> Reply<HttpResponse> {
    let written = client.replace(SPIDERS, &Spider { id: *id, ..spider }).await?;
    let position = written.position().await?;
    let is_here = tokio::time::timeout(TIMEOUT, replica.wait_for(&position)).await;
    let status = if matches!(is_here, Ok(Ok(()))) { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok(HttpResponse::build(status).json(json!({"position": position})))
}

#[delete("/spiders/{id}")]
async fn remove(client: Data<Client>, id: Path<u64>) -> Reply<Option<Json<Spider>>> {
    Ok(client.delete(SPIDERS, *id).await?.row()?.map(Json))
}

/// Server-sent events: the current content, then each transaction. An event's id is its position, so
/// a browser that reconnects goes on where it was, at this instance or at another.
#[get("/changes")]
async fn changes(replica: Data<Handle>, request: HttpRequest) -> Reply<HttpResponse> {
    let subscription = match request.headers().get("last-event-id") {
        Some(id) => Subscription::after(id.to_str().unwrap_or("?").parse()?),
        None => Subscription::with_content(),
    };
    let events = replica.changes(subscription.space(SPIDERS))?.map(|event| {
        let text = event.and_then(describe).unwrap_or_else(|error| {
            format!("event: failure\ndata: {}\n\n", json!(error.to_string()))
        });
        Ok::<_, Failure>(Bytes::from(text))
    });
    Ok(HttpResponse::Ok().content_type("text/event-stream").streaming(events))
}

fn describe(event: ChangeEvent) -> lycosa::Result<String> {
    let list = |list: &[Change]| {
        let item = |change: &Change| {
            Ok(json!({
                "operation": change.operation().to_string(),
                "id": change.key().map(|key| key.decode::<(u64,)>()).transpose()?.map(|key| key.0),
                "old": change.old_row::<Spider>()?,
                "new": change.new_row::<Spider>()?,
            }))
        };
        list.iter().map(item).collect::<lycosa::Result<serde_json::Value>>()
    };
    Ok(match event {
        ChangeEvent::Content(rows) => format!("event: content\ndata: {}\n\n", list(&rows)?),
        ChangeEvent::Commit(commit) => {
            format!("id: {}\ndata: {}\n\n", commit.position, list(&commit.changes)?)
        }
        ChangeEvent::Reached(position) => format!("id: {position}\n\n"),
        _ => String::new(),
    })
}

type Reply<T> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Failure(#[from] lycosa::Error);

impl ResponseError for Failure {
    fn status_code(&self) -> StatusCode {
        match self.0.kind() {
            ErrorKind::Invalid | ErrorKind::ForeignPosition => StatusCode::BAD_REQUEST,
            ErrorKind::Unavailable | ErrorKind::ReadOnly => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}
