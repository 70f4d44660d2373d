//! A booking service of three instances, each with its own member of one replica set.
//!
//! Every instance takes bookings and answers from its own memory. The members elect a leader, so any one instance can be
//! killed, and no booking that was confirmed is lost:
//!
//! ```sh
//! export BOOKING_PASSWORD=secret PEERS=127.0.0.1:3301,127.0.0.1:3302,127.0.0.1:3303
//! for n in 1 2 3; do cargo run --example booking -- booking-$n 127.0.0.1:808$n 127.0.0.1:330$n $PEERS & done
//! curl -X PUT localhost:8081/bookings/$(uuidgen) --json '{"room": "attic", "night": "2027-05-01", "price": "79.90"}'
//! curl 'localhost:8082/rooms/attic?from=2027-05-01'
//! curl localhost:8083/leader
//! ```

use actix_web::http::StatusCode;
use actix_web::web::{Data, Json, Path, Query};
use actix_web::{App, HttpServer, ResponseError, get, put};
use chrono::{DateTime, NaiveDate, Utc};
use lycosa::schema::{Schema, SpaceSchema};
use lycosa::{Error, ErrorKind, Handle, Index, Node, Space, Transaction};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct Booking {
    id: Uuid,
    room: String,
    night: NaiveDate,
    price: Decimal,
    made_at: DateTime<Utc>,
}

#[derive(Serialize, Deserialize)]
struct Request {
    room: String,
    night: NaiveDate,
    price: Decimal,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("the room is taken on {0}")]
struct Taken(NaiveDate);

const BOOKINGS: Space<Booking> = Space::new("bookings");
const BY_ROOM: Index<Booking> = BOOKINGS.index("room");
const PAGE: usize = 100;

/// This runs on the leader. The guest chooses the id, so a request whose answer was lost can be sent again.
fn book(transaction: &mut Transaction, (id, request): (Uuid, Request)) -> lycosa::Result<Booking> {
    let Request { room, night, price } = request;
    let is_same = |earlier: &Booking| (&earlier.room, earlier.night) == (&room, night);
    if let Some(earlier) = transaction.get(BOOKINGS, id)?.filter(is_same) {
        return Ok(earlier);
    }
    if transaction.get(BY_ROOM, (&room, night))?.is_some() {
        return Err(Error::abort_with(Taken(night)));
    }
    let booking = Booking { id, room, night, price, made_at: std::time::SystemTime::now().into() };
    transaction.insert(BOOKINGS, &booking)?;
    Ok(booking)
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [data_dir, http, listen, peers] = Vec::from_iter(std::env::args().skip(1))
        .try_into()
        .map_err(|_| "usage: booking DATA_DIR HTTP_ADDRESS OWN_ADDRESS ADDRESS,ADDRESS,ADDRESS")?;
    let password = std::env::var("BOOKING_PASSWORD").map_err(|_| "set BOOKING_PASSWORD")?;

    let node = Node::builder()
        .data_dir(data_dir)
        .listen(listen)
        .replication(peers.split(',').map(|peer| format!("admin:{password}@{peer}")))
        .admin_password(&password)
        .option("election_mode", "candidate")
        .procedure("book", book)
        .start()?;
    let db = node.handle();
    let bookings =
        SpaceSchema::of(BOOKINGS).primary_key(["id"]).unique_index("room", ["room", "night"]);
    db.declare(&Schema::new().space(bookings)).await?;

    let shared = Data::new(db.clone());
    let server = HttpServer::new(move || {
        App::new().app_data(shared.clone()).service((reserve, of_room, leader))
    });
    let server = server.shutdown_timeout(1).bind(http)?;
    println!("serving http://{}", server.addrs()[0]);
    tokio::select! {
        served = server.run() => served?,
        // Better to be restarted than to serve stale data for good.
        failure = db.stranded() => return Err(failure.into()),
    }
    Ok(node.stop().await?)
}

#[put("/bookings/{id}")]
async fn reserve(
    db: Data<Handle>,
    id: Path<Uuid>,
    Json(request): Json<Request>,
) -> Reply<Json<Booking>> {
    Ok(Json(db.call("book", (*id, request)).await?.0))
}

#[derive(Deserialize)]
struct Nights {
    from: Option<NaiveDate>,
    /// The id of the last booking of the page before.
    after: Option<Uuid>,
}

#[get("/rooms/{room}")]
async fn of_room(
    db: Data<Handle>,
    room: Path<String>,
    Query(nights): Query<Nights>,
) -> Reply<Option<Json<Vec<Booking>>>> {
    let view = db.view()?;
    let last = match nights.after.map(|id| view.get(BOOKINGS, id)).transpose()? {
        Some(None) => return Ok(None),
        last => last.flatten(),
    };
    let bookings = BY_ROOM.matching(&*room).range(nights.from.unwrap_or_default()..);
    Ok(Some(Json(view.select(bookings.after(&last).limit(PAGE))?)))
}

#[get("/leader")]
async fn leader(db: Data<Handle>) -> Json<serde_json::Value> {
    let status = db.status();
    let is_here = status.leader.as_ref().is_some_and(|it| it.uuid == db.instance_uuid());
    Json(json!({"leader": status.leader.map(|it| it.id), "term": status.term, "is_here": is_here}))
}

type Reply<T> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Failure(#[from] Error);

impl ResponseError for Failure {
    fn status_code(&self) -> StatusCode {
        match self.0.kind() {
            _ if self.0.cause_as::<Taken>().is_some() => StatusCode::CONFLICT,
            ErrorKind::DuplicateKey => StatusCode::CONFLICT,
            // The guest sends the same request again, here or to another instance.
            ErrorKind::OutcomeUnknown | ErrorKind::ReadOnly => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}
