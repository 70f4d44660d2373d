//! A blocking IPROTO client. Values are JSON, with integer map keys written as text.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use base64::Engine;
use rmpv::Value;
use sha1::{Digest, Sha1};

use super::{Json, TIMEOUT, json};

/// The space that most tests use: an unsigned primary key, then anything.
pub const SPACE: u32 = 512;

pub const SELECT: u32 = 1;
pub const INSERT: u32 = 2;
pub const REPLACE: u32 = 3;
pub const UPDATE: u32 = 4;
pub const DELETE: u32 = 5;
pub const AUTH: u32 = 7;
pub const EVAL: u32 = 8;
pub const UPSERT: u32 = 9;
pub const CALL: u32 = 10;
pub const BEGIN: u32 = 14;
pub const COMMIT: u32 = 15;
pub const ROLLBACK: u32 = 16;
pub const PING: u32 = 64;
pub const SUBSCRIBE: u32 = 66;
pub const ID: u32 = 73;
pub const WATCH: u32 = 74;
pub const UNWATCH: u32 = 75;
pub const WATCH_ONCE: u32 = 77;

/// A code and a message.
pub type Refusal = (u64, String);
pub type Outcome = Result<Json, Refusal>;

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Client {
    socket: BufReader<Box<dyn Stream>>,
    pub greeting: String,
    /// The stream of every request; 0 for none.
    pub stream: u64,
    unsent: Vec<u8>,
    sync: u64,
}

#[derive(Debug)]
pub struct Frame {
    pub header: Json,
    pub body: Json,
    pub raw_body: Vec<u8>,
}

impl Frame {
    pub fn sync(&self) -> u64 {
        self.header["1"].as_u64().unwrap_or(0)
    }

    pub fn outcome(mut self) -> Outcome {
        match self.header["0"].as_u64().unwrap() {
            0 => Ok(self.body.get_mut("48").map(Json::take).unwrap_or_default()),
            kind => Err((kind & 0x7fff, self.body["49"].as_str().unwrap().to_owned())),
        }
    }
}

pub fn encode(value: &Json, out: &mut Vec<u8>) {
    fn convert(value: &Json) -> Value {
        match value {
            Json::Null => Value::Nil,
            Json::Bool(value) => (*value).into(),
            Json::Number(number) => {
                let integer = number.as_u64().map(Value::from).or(number.as_i64().map(Value::from));
                integer.unwrap_or_else(|| number.as_f64().unwrap().into())
            }
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Value::Array(items.iter().map(convert).collect()),
            Json::Object(map) if map.contains_key("$bin") => {
                Value::Binary(serde_json::from_value(map["$bin"].clone()).unwrap())
            }
            Json::Object(map) if map.contains_key("$ext") => {
                let (kind, bytes) = serde_json::from_value(map["$ext"].clone()).unwrap();
                Value::Ext(kind, bytes)
            }
            Json::Object(map) => {
                let key = |key: &str| key.parse::<u64>().map_or(key.into(), Value::from);
                Value::Map(map.iter().map(|(name, value)| (key(name), convert(value))).collect())
            }
        }
    }
    rmpv::encode::write_value(out, &convert(value)).unwrap();
}

fn decode(value: Value) -> Json {
    match value {
        Value::Nil => Json::Null,
        Value::Boolean(value) => value.into(),
        Value::Integer(number) => {
            number.as_u64().map_or_else(|| number.as_i64().into(), Json::from)
        }
        Value::F32(number) => number.into(),
        Value::F64(number) => number.into(),
        Value::String(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        Value::Binary(bytes) => json!({"$bin": bytes}),
        Value::Ext(kind, bytes) => json!({"$ext": [kind, bytes]}),
        Value::Array(items) => items.into_iter().map(decode).collect(),
        Value::Map(entries) => {
            let key = |key: Value| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
            entries.into_iter().map(|(name, value)| (key(name), decode(value))).collect()
        }
    }
}

pub fn password_hash(password: &str) -> String {
    base64::engine::general_purpose::STANDARD.encode(Sha1::digest(Sha1::digest(password)))
}

/// The first fields of `tuples`.
pub fn ids(tuples: &[Json]) -> Vec<u64> {
    tuples.iter().map(|tuple| tuple[0].as_u64().unwrap()).collect()
}

pub fn select_body(space: u32, index: u32, iterator: u32, key: Json) -> Json {
    json!({"16": space, "17": index, "18": u32::MAX, "20": iterator, "32": key})
}

impl Client {
    pub fn connect(address: &str) -> io::Result<Self> {
        let stream: Box<dyn Stream> = match address.strip_prefix("unix/:") {
            Some(path) => {
                let stream = UnixStream::connect(path)?;
                stream.set_read_timeout(Some(TIMEOUT))?;
                Box::new(stream)
            }
            None => {
                let stream = TcpStream::connect(address)?;
                stream.set_read_timeout(Some(TIMEOUT))?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
        };
        let (mut stream, mut greeting) = (BufReader::new(stream), [0; 128]);
        stream.read_exact(&mut greeting)?;
        Ok(Self {
            socket: stream,
            stream: 0,
            greeting: String::from_utf8(greeting.into()).unwrap(),
            unsent: Vec::new(),
            sync: 0,
        })
    }

    pub fn login_body(&self, user: &str, password: &str) -> Json {
        let salt =
            base64::engine::general_purpose::STANDARD.decode(self.greeting[64..].trim()).unwrap();
        let once = Sha1::digest(password);
        let mask = Sha1::digest([&salt[..20], &Sha1::digest(once)].concat());
        let scramble: Vec<u8> = once.iter().zip(mask).map(|(a, b)| a ^ b).collect();
        json!({"35": user, "33": ["chap-sha1", {"$bin": scramble}]})
    }

    pub fn log_in(&mut self, user: &str, password: &str) -> Outcome {
        self.request(AUTH, self.login_body(user, password))
    }

    /// Adds a request to what the next `receive` sends, and returns its sync.
    pub fn queue(&mut self, kind: u32, body: Json) -> u64 {
        self.sync += 1;
        let mut payload = Vec::new();
        let mut header = json!({"0": kind, "1": self.sync});
        if self.stream != 0 {
            header["10"] = self.stream.into();
        }
        encode(&header, &mut payload);
        encode(&body, &mut payload);
        self.queue_payload(&payload);
        self.sync
    }

    pub fn queue_payload(&mut self, payload: &[u8]) {
        encode(&json!(payload.len()), &mut self.unsent);
        self.queue_bytes(payload);
    }

    pub fn queue_bytes(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.socket.get_mut().write_all(&std::mem::take(&mut self.unsent))
    }

    pub fn receive_bytes(&mut self) -> io::Result<Vec<u8>> {
        self.flush()?;
        let mut prefix = [0; 5];
        self.socket.read_exact(&mut prefix)?;
        assert_eq!(prefix[0], 0xce, "clients take exactly five bytes for the length");
        let mut payload = vec![0; u32::from_be_bytes(prefix[1..].try_into().unwrap()) as usize];
        self.socket.read_exact(&mut payload).map(|()| payload)
    }

    pub fn receive(&mut self) -> io::Result<Frame> {
        let payload = self.receive_bytes()?;
        let mut rest = &payload[..];
        let header = decode(rmpv::decode::read_value(&mut rest).unwrap());
        let raw_body = rest.to_vec();
        let body = if rest.is_empty() {
            Json::Null
        } else {
            decode(rmpv::decode::read_value(&mut rest).unwrap())
        };
        assert!(rest.is_empty(), "bytes after the body");
        Ok(Frame { header, body, raw_body })
    }

    pub fn exchange(&mut self, kind: u32, body: Json) -> io::Result<Frame> {
        let sync = self.queue(kind, body);
        self.receive().inspect(|frame| assert_eq!(frame.sync(), sync))
    }

    pub fn request(&mut self, kind: u32, body: Json) -> Outcome {
        self.exchange(kind, body).unwrap().outcome()
    }

    /// Sends all the requests before reading any reply, and returns the outcomes in their order.
    pub fn pipeline(&mut self, requests: impl IntoIterator<Item = (u32, Json)>) -> Vec<Outcome> {
        let syncs: Vec<_> =
            requests.into_iter().map(|(kind, body)| self.queue(kind, body)).collect();
        let mut frames: Vec<_> = syncs.iter().map(|_| self.receive().unwrap()).collect();
        frames.sort_by_key(Frame::sync);
        assert!(frames.iter().map(Frame::sync).eq(syncs));
        frames.into_iter().map(Frame::outcome).collect()
    }

    pub fn insert(&mut self, space: u32, tuple: Json) -> Outcome {
        self.request(INSERT, json!({"16": space, "33": tuple}))
    }

    pub fn delete(&mut self, space: u32, key: Json) -> Outcome {
        self.request(DELETE, json!({"16": space, "32": key}))
    }

    pub fn update(&mut self, space: u32, key: Json, operations: Json) -> Outcome {
        self.request(UPDATE, json!({"16": space, "32": key, "33": operations}))
    }

    pub fn upsert(&mut self, space: u32, tuple: Json, operations: Json) -> Outcome {
        self.request(UPSERT, json!({"16": space, "33": tuple, "40": operations}))
    }

    pub fn select(
        &mut self,
        space: u32,
        index: u32,
        iterator: u32,
        key: Json,
    ) -> Result<Vec<Json>, Refusal> {
        let tuples = self.request(SELECT, select_body(space, index, iterator, key))?;
        Ok(serde_json::from_value(tuples).unwrap())
    }

    pub fn tuples(&mut self, space: u32) -> Vec<Json> {
        self.select(space, 0, 2, json!([])).unwrap()
    }

    /// The first value that the function returns.
    pub fn call(&mut self, function: &str, arguments: Json) -> Outcome {
        Ok(self.request(CALL, json!({"34": function, "33": arguments}))?[0].clone())
    }

    /// The first value that the code returns.
    #[track_caller]
    pub fn eval(&mut self, code: &str) -> Json {
        self.try_eval(code).unwrap()
    }

    pub fn try_eval(&mut self, code: &str) -> Outcome {
        Ok(self.request(EVAL, json!({"39": code, "33": []}))?[0].clone())
    }

    /// Sends the code, and reads no reply.
    pub fn begin_eval(&mut self, code: &str) -> u64 {
        let sync = self.queue(EVAL, json!({"39": code, "33": []}));
        self.flush().unwrap();
        sync
    }

    #[track_caller]
    pub fn create_space(&mut self, id: u32, options: Json) {
        self.insert(280, json!([id, 1, format!("s{id}"), "memtx", 0, options, []])).unwrap();
        self.insert(288, json!([id, 0, "primary", "tree", {"unique": true}, [[0, "unsigned"]]]))
            .unwrap();
    }

    /// Inserts a tuple into [`SPACE`] for each id.
    #[track_caller]
    pub fn fill(&mut self, ids: impl IntoIterator<Item = u64>) {
        let mut ids = ids.into_iter().peekable();
        while ids.peek().is_some() {
            let insert = |id| (INSERT, json!({"16": SPACE, "33": [id, format!("row {id}")]}));
            for outcome in self.pipeline(ids.by_ref().take(500).map(insert)) {
                outcome.unwrap();
            }
        }
    }
}
